"""Drafting networks that read the hidden states of the model they draft for, their target.

`head` is the interface, `mtp` and `dflash` are the two kinds, and `loading` builds them.
"""
