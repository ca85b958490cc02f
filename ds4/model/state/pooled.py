"""A layer cache that gains one row for every few tokens."""

import mlx.core as mx
from mlx_lm.models.cache import KVCache


class PooledCache(KVCache):
    """`offset` counts rows. Row i is final once token `(i + 1) * stride - 1` has been seen."""

    def __init__(self, stride: int) -> None:
        super().__init__()
        self.stride = stride

    def reserve(self, rows: int, sizes: tuple[int, int], dtype: mx.Dtype) -> None:
        """Allocate for `rows` and one more, so that the size follows from the token count alone."""
        held = 0 if self.keys is None else self.keys.shape[2]
        if rows < held:
            return
        added = (rows // self.step + 1) * self.step - held
        keys, values = (mx.zeros((1, 1, added, size), dtype) for size in sizes)
        if self.keys is not None and self.values is not None:
            keys = mx.concatenate([self.keys, keys], axis=2)
            values = mx.concatenate([self.values, values], axis=2)
        self.keys, self.values = keys, values
