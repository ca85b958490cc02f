"""Compresses each group of tokens into one cached row."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import mlx.core as mx
from mlx.nn.layers.base import Module
from mlx.nn.layers.linear import Linear
from mlx.nn.layers.normalization import RMSNorm
from mlx_lm.models.cache import RotatingKVCache

from ds4.model.architectures.deepseek_v4.config import LayerPlan, ModelArgs
from ds4.model.architectures.deepseek_v4.rotation import Rotation
from ds4.model.state.pooled import PooledCache


class Compressor(Module):
    """The weights that make one kind of row: attention's, or the indexer's."""

    def __init__(self, args: ModelArgs, plan: LayerPlan, size: int) -> None:
        super().__init__()
        self.size = size
        self.rotation = Rotation(size, args.rotated, args.compressed_rope)
        width = size * _groups_per_row(plan)
        self.wkv = Linear(args.hidden_size, width, bias=False)
        self.wgate = Linear(args.hidden_size, width, bias=False)
        self.ape = mx.zeros((plan.stride, width))
        self.norm = RMSNorm(size, args.rms_norm_eps)


def make_caches(plan: LayerPlan) -> tuple[RotatingKVCache, PooledCache]:
    """A window of the tokens that the next compressed row needs (the tail), and those rows."""
    return RotatingKVCache(plan.stride * _groups_per_row(plan)), PooledCache(plan.stride)


class Pooling:
    """Runs a layer's compressors in one pass, which works as each feature is pooled alone."""

    def __init__(self, plan: LayerPlan, compressors: Sequence[Compressor]) -> None:
        self._plan = plan
        self._compressors = compressors

    def project(self, x: mx.array) -> tuple[mx.array, mx.array]:
        """Each token's values, and the gates that weigh them within its group."""
        return (
            self._join([compressor.wkv(x) for compressor in self._compressors]),
            self._join([compressor.wgate(x) for compressor in self._compressors]),
        )

    def extend(self, tail: Any, cache: PooledCache, values: mx.array, gates: mx.array) -> None:
        """Take one sequence's next projections, [1, 1, tokens, width], and cache finished rows."""
        tail.update_and_fetch(values, gates)
        first, last = cache.offset, tail.offset // self._plan.stride
        sizes = [compressor.size for compressor in self._compressors]
        cache.reserve(last, (sizes[0], sum(sizes[1:])), values.dtype)
        if last == first:
            return
        pooled = self._pool(tail, first, last).astype(values.dtype)[None, None]
        parts = mx.split(pooled, list(accumulate(sizes[:-1])), axis=-1)
        for compressor, part, buffer in zip(
            self._compressors, parts, (cache.keys, cache.values), strict=False
        ):
            assert buffer is not None
            rows = compressor.rotation.apply(compressor.norm(part), first, self._plan.stride)
            buffer[..., first:last, :] = rows
        cache.offset = last

    def _pool(self, tail: Any, first: int, last: int) -> mx.array:
        stride, overlaps = self._plan.stride, self._plan.sparse
        start = max(first - overlaps, 0) * stride

        def groups(ring: mx.array) -> mx.array:
            rows = tail._temporal_order(ring)[0, 0]
            oldest = tail.offset - rows.shape[0]
            return mx.unflatten(rows[start - oldest : last * stride - oldest], 0, (-1, stride))

        values = groups(tail.keys)
        gates = groups(tail.values) + self._join([part.ape for part in self._compressors])
        if overlaps:
            values, gates = _overlap(values, first, 0), _overlap(gates, first, -mx.inf)
        return (mx.softmax(gates, axis=1) * values).sum(axis=1)

    def _join(self, parts: list[mx.array]) -> mx.array:
        if len(parts) == 1:
            return parts[0]
        halves = [mx.unflatten(part, -1, (2, -1)) for part in parts]
        return mx.concatenate(halves, axis=-1).flatten(-2)


def _groups_per_row(plan: LayerPlan) -> int:
    return 2 if plan.sparse else 1


def _overlap(groups: mx.array, first: int, padding: float) -> mx.array:
    """A row takes the first half of the features from the group before, the rest from its own."""
    if first == 0:
        groups = mx.pad(groups, [(1, 0), (0, 0), (0, 0)], constant_values=padding)
    ahead, own = mx.split(groups, 2, axis=-1)
    return mx.concatenate([ahead[:-1], own[1:]], axis=1)
