"""Speculation within a step: `drafting` adds drafts to it, and `verification` checks them."""
