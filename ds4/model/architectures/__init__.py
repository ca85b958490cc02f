"""The networks that mlx-lm lacks. A new one goes here, and `classes` registers it."""
