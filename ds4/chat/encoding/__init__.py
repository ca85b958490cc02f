"""Turns long texts into tokens, piece by piece, with a cache and within limits.

Start at `encoder`. `cuts` says where a text may be cut, and `limits` what is refused.
"""
