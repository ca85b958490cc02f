"""Runs the tokens of many sequences through an mlx-lm model in one pass. Start at `runner`.

`views` batches attention, `recurrence` batches recurrent layers, and `probe` checks both at load.
"""
