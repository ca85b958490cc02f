"""DeepSeek V4, which mlx-lm lacks."""
