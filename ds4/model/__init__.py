"""Everything that knows mlx-lm's internals. Start at `prepare`, which makes a model ready to run.

`source` has its files, `forward` its passes, `state` its live caches and `memory` the process's
budget. `architectures` has the networks that mlx-lm lacks.
"""
