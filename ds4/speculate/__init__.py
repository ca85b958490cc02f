"""Guesses a reply's next tokens, so that the model can check several in one pass.

Start at `speculator`, which asks each `drafter` for a `draft` and lets the cost `gate` size it.
"""
