"""Turns a conversation into tokens with the model's template. Start at `builder`.

`rendering` arranges and escapes a chat, `template` runs the template on it, and `prediction`
looks ahead to the prompts that will follow.
"""
