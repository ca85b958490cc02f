"""From the model that a request names to a loaded one. Start at `registry`.

`pool` holds the loaded models and lends them out, `eviction` chooses which of them make room, and
`loader` loads and unloads one. Only `loader` reaches MLX.
"""
