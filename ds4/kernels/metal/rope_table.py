"""The cosines and sines of a step's positions, which the attention prologue multiplies by."""

import mlx.core as mx

from ds4.kernels.layers import Heads, Offset


class RopeTable:
    """Computes them once for all the layers of a step that share a rotation.

    They come from the model's own RoPE, applied to unit pairs. So they hold its scaling, and
    agree with the keys that it rotated in prefill, even where float32 angles are coarse.
    """

    def __init__(self, heads: Heads) -> None:
        self.rope = heads.rope
        half = heads.rotated // 2
        pairs = [1.0, 0.0] * half if heads.interleaved else [1.0] * half + [0.0] * half
        self._units = mx.array(pairs + [0.0] * (heads.size - heads.rotated))
        self._offset: Offset | None = None
        self._table = self._units

    def at(self, offset: Offset, batch: int, tokens: int) -> mx.array:
        """Returns float32 [batch, 1, tokens, size]. An array `offset` must never be modified."""
        known, shape = self._offset, (batch, 1, tokens, self._units.size)
        same = known is offset or (type(known) is type(offset) is int and known == offset)
        if not same or self._table.shape != shape:
            self._table = self.rope(mx.broadcast_to(self._units, shape), offset)
            self._offset = offset
        return self._table
