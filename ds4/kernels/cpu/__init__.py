"""C++ kernels for x86-64 Linux, where MLX's own CPU build is scalar."""
