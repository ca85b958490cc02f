"""Saved sequences that later prompts resume from."""
