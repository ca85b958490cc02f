"""The thread that owns MLX, and turns requests for tokens into tokens.

Start at `loop`, whose step is three calls: the `scheduler` picks the work, the `executor` runs it,
and each `sequence` takes its result. Other threads see only `engine` and the data in `request`.
"""
