"""Drafters that copy text which is already there, and run no model.

`copier` is the default. It searches a request's `sources`, which add `views` of the messages to
the prompt, through an `index`. `ngrams` and `pool` are llama.cpp's kinds.
"""
