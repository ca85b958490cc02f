"""Turns a reply's tokens into reasoning, text and tool calls. Start at `parser`."""
