"""Chats and completions in, one event stream out. Every API translates to this."""
