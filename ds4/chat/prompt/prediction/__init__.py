"""Tells the cache what later prompts will look like.

`prefix` predicts how the next prompt starts, and `marks` where later prompts leave this one.
"""
