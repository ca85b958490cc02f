"""Measures ds4 beside mlx_lm.server and llama.cpp, and prints a Markdown table."""
