"""Scheduling and the step loop, on the one thread that owns MLX."""
