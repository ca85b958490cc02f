"""What a head is, and how it keeps its state.

A head's per-token state is extra layers of its target's cache, filled in every pass. Whatever
marks, rewinds, forks, measures or stores that cache then does the same for the head.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Protocol

import mlx.core as mx
from mlx_lm.models.cache import KVCache

from ds4.model.forward.views import Batch
from ds4.model.source.source import ModelSource


class Head(Protocol):
    source: ModelSource
    """The head's files, which are part of the disk cache's key."""

    @property
    def taps(self) -> Sequence[int]:
        """The target's layers whose outputs it reads."""

    def make_cache(self) -> list[Any]: ...

    def fill(self, batch: Batch, tokens: mx.array, tapped: list[mx.array]) -> None:
        """Add a pass to each span's `head_layers`. The arrays are in the pass's layout."""


def keys_and_values(
    attention: Any, rope: Any, hidden: mx.array, offset: int | mx.array
) -> tuple[mx.array, mx.array]:
    """Runs a Qwen-style attention module's projections. Returns [batch, heads, rows, size]."""
    shape = (-1, attention.k_norm.weight.size)
    keys = attention.k_norm(mx.unflatten(attention.k_proj(hidden), -1, shape))
    values = mx.unflatten(attention.v_proj(hidden), -1, shape)
    return rope(keys.swapaxes(1, 2), offset=offset), values.swapaxes(1, 2)


def append(batch: Batch, layer: int, keys: mx.array, values: mx.array) -> None:
    for span, *rows in zip(batch.spans, batch.split(keys, 2), batch.split(values, 2), strict=True):
        span.cache.head_layers[layer].update_and_fetch(*rows)


class Scratch:
    """A cache whose attention starts at row `first`, and whose positions are off by `shift`."""

    def __init__(self, cache: KVCache, first: int, shift: int) -> None:
        self._cache = cache
        self._first = first
        self._shift = shift

    @property
    def offset(self) -> int:
        return int(self._cache.offset) + self._shift

    def update_and_fetch(self, keys: mx.array, values: mx.array) -> tuple[mx.array, mx.array]:
        keys, values = self._cache.update_and_fetch(keys, values)
        return keys[..., self._first :, :], values[..., self._first :, :]


@contextmanager
def scratch(cache: KVCache, first: int, shift: int = 0) -> Iterator[Scratch]:
    """Lets a draft write past a cache's end for a while. Concatenating would copy the cache."""
    offset = cache.offset
    try:
        yield Scratch(cache, first, shift)
    finally:
        cache.offset = offset
