"""The op interface, its plain twins, and the choice of faster kernels."""
