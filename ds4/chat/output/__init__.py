"""Turns a reply's tokens into reasoning, text and tool calls.

Start at `parser`, which feeds a `scanner`. A `reader` splits that text, `quoting` and `calls`
decide which markers and calls are meant, and the `builder` collects the message.
"""
