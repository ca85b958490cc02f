"""The HTTP APIs. Nothing here touches MLX."""
