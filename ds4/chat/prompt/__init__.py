"""Turns a conversation into tokens with the model's template. Start at `rendering`."""
