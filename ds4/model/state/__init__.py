"""The live cache: what each layer holds for one running sequence. Start at `cache`.

`stack` holds the recurrent state of a batch, and `snapshot` turns a cache into arrays for disk.
"""
