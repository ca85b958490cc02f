"""The formats in which models call tools: how each writes a call, reads one, and constrains one.

Start at `base.CallFormat`. `known` lists the formats with their markers, and `reading` holds what
their readers share.
"""
