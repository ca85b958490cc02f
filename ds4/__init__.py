"""A chat server and inference engine for Apple Silicon, on MLX."""
