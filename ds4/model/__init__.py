"""Loading, live caches and the packed forward: all knowledge of mlx-lm's internals."""
