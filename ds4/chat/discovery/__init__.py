"""Learns at load what a chat template does, by rendering the made-up chats of `probes.py`.

`thinking.py` finds the markers of a thought, and `capabilities.py` everything else. For tools it
asks `tools.py`, which tries the format that the template writes (`written.py`, `layout.py`), then
one that it only describes or implies (`described.py`), and last ds4's own.
"""
