"""Templates, stop ids and reply parsing. Nothing here touches MLX."""
