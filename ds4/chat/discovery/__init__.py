"""Learns at load how a model thinks and calls tools, by rendering made-up chats.

`thinking.py` finds the markers of a thought. `tools.py` asks `written.py` for the format in which
the template writes calls, and then `described.py` for one that it only describes or implies.
"""
