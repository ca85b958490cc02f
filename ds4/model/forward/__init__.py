"""Runs the tokens of many sequences through an mlx-lm model in one pass. Start at `runner`."""
