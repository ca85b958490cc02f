"""DeepSeek V4, which mlx-lm lacks. Start at `model`; `weights` reads its published layouts."""
