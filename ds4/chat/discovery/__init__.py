"""Learns at load how a model calls tools, by rendering made-up chats through its template.

Start with `tools.py`. It asks `written.py` for the format in which the template writes calls,
and then `described.py` for one that the template or the vocabulary only hints at.
"""
