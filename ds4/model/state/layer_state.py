"""How each kind of mlx-lm layer cache is measured, snapshotted and put back."""

import copy
import sys
from collections.abc import Iterator, Sequence
from typing import Any, Protocol

import mlx.core as mx
from mlx_lm.models.cache import ArraysCache, KVCache, RotatingKVCache

from ds4.kernels.ops import Ops
from ds4.model.state.pooled import PooledCache
from ds4.model.state.quantized import QuantizedCache
from ds4.model.state.stack import RecurrentState

GROWTH = KVCache.step
"""Caches allocate this many rows at a time."""

State = tuple[Any, ...]
"""What one window or recurrent layer held at a position."""


class StatesAtStops(Protocol):
    """A layer's state at each stop of a span. A list will do."""

    def __getitem__(self, index: int, /) -> State: ...


def capacity_for(rows: int) -> int:
    return -(-rows // GROWTH) * GROWTH


class Rows:
    """Keys and values that only grow, so any earlier position is a matter of trimming."""

    quantized = False

    def __init__(self, cache: Any, ops: Ops, stride: int = 1) -> None:
        self.cache = cache
        self.stride = stride
        """Tokens for each row."""
        self._ops = ops

    def arrays(self) -> list[mx.array]:
        return [] if self.cache.keys is None else [self.cache.keys, self.cache.values]

    def rows_at(self, position: int) -> int:
        return position // self.stride

    def trim(self, position: int) -> None:
        self.cache.offset = min(self.cache.offset, self.rows_at(position))

    def fill(self, *buffers: mx.array, rows: int | None = None) -> None:
        """Start from a copy of their first `rows`, or of all, with space for at least one more."""
        rows = buffers[0].shape[2] if rows is None else rows
        self._copy(buffers, rows, capacity_for(rows + 1))

    def grow(self, tokens: int) -> None:
        buffers, capacity = self.arrays(), capacity_for(self.rows_at(tokens))
        if buffers and buffers[0].shape[2] < self.rows_at(tokens):
            self._copy(buffers, self.cache.offset, capacity)

    def bytes_per_row(self) -> int:
        return _bytes_per_row(self.arrays())

    def _copy(self, buffers: Sequence[mx.array], rows: int, capacity: int) -> None:
        pairs = zip(buffers[::2], buffers[1::2], strict=True)
        self._hold([self._ops.restore(*pair, capacity, rows) for pair in pairs])
        self.cache.offset = rows

    def _hold(self, pairs: list[tuple[mx.array, mx.array]]) -> None:
        ((self.cache.keys, self.cache.values),) = pairs


class QuantizedRows(Rows):
    """Its buffers are three pairs of keys and values: codes, scales and biases."""

    quantized = True

    def arrays(self) -> list[mx.array]:
        pairs = zip(self.cache.keys or (), self.cache.values or (), strict=True)
        return [buffer for pair in pairs for buffer in pair]

    def _hold(self, pairs: list[tuple[mx.array, mx.array]]) -> None:
        self.cache.keys, self.cache.values = zip(*pairs, strict=True)


class Window:
    """The latest keys and values, in a ring. A snapshot holds them oldest first."""

    def __init__(self, cache: RotatingKVCache, ops: Ops) -> None:
        self.cache: Any = cache
        self.rows: int = cache.max_size
        self._ops = ops

    def arrays(self) -> list[mx.array]:
        return [] if self.cache.keys is None else [self.cache.keys, self.cache.values]

    def snapshot(self, back: int = 0) -> State:
        """The window as it was `back` tokens ago. Those must all be from the latest update."""
        cache = self.cache
        if cache.keys is None:
            return ()
        count = min(cache.offset - back, self.rows)
        first = (cache._idx - back - count) % cache.keys.shape[2]
        return self._ops.pack(cache.keys, cache.values, first, count)

    def restore(self, state: State, position: int) -> None:
        cache = self.cache
        if not state:
            cache.keys, cache.values, cache.offset, cache._idx = None, None, 0, 0
            return
        count = state[0].shape[2]
        capacity = min(capacity_for(count + 1), self.rows)
        # Fresh handles, because the cache assigns through them and the snapshot must not change.
        keys, values = map(copy.copy, state)
        if capacity > count:
            keys, values = self._ops.restore(keys, values, capacity)
        cache.keys, cache.values, cache.offset, cache._idx = keys, values, position, count

    def bytes_per_token(self) -> int:
        return _bytes_per_row(self.arrays())


class Recurrent:
    """State of a fixed size, which each token replaces."""

    rows = 1

    def __init__(self, cache: ArraysCache, owner: RecurrentState) -> None:
        self.cache: Any = cache
        self._owner = owner

    def arrays(self) -> list[mx.array]:
        """Empty while the state is in a stack."""
        return list(arrays_in(self.cache.cache))

    def snapshot(self) -> State:
        # A slice would keep a whole stack or prefill chunk alive.
        return tuple(
            mx.contiguous(part) if isinstance(part, mx.array) else copy.deepcopy(part)
            for part in self._owner.read(self.cache)
        )

    def restore(self, state: State, position: int) -> None:
        self._owner.leave()
        self.cache.cache = copy.deepcopy(list(state))

    def bytes_per_token(self) -> int:
        return sum(array.nbytes for array in arrays_in(self._owner.read(self.cache)))


class Opaque:
    """A cache of a kind unknown to us. A snapshot is all of it: always right, but large."""

    rows = sys.maxsize

    def __init__(self, cache: object) -> None:
        self.cache: Any = cache

    def arrays(self) -> list[mx.array]:
        return list(arrays_in(self.cache))

    def snapshot(self) -> State:
        return (copy.deepcopy(vars(self.cache)),)

    def restore(self, state: State, position: int) -> None:
        self.cache.__dict__ = copy.deepcopy(state[0])

    def bytes_per_token(self) -> int:
        """An estimate, which assumes that the cache has allocated one block of rows."""
        return sum(array.nbytes for array in self.arrays()) // GROWTH


Stateful = Window | Recurrent | Opaque


def wrap(cache: Any, ops: Ops, recurrent: RecurrentState) -> Rows | Stateful:
    # Types must match exactly, because a subclass may keep more state than its parent does.
    if type(cache) is KVCache:
        return Rows(cache, ops)
    if type(cache) is PooledCache:
        return Rows(cache, ops, cache.stride)
    if type(cache) is QuantizedCache:
        return QuantizedRows(cache.packed, ops)
    if type(cache) is RotatingKVCache and cache.keep == 0:
        return Window(cache, ops)
    if type(cache) is ArraysCache:
        return Recurrent(cache, recurrent)
    return Opaque(cache)


def arrays_in(value: object) -> Iterator[mx.array]:
    if isinstance(value, mx.array):
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from arrays_in(item)
    elif isinstance(value, dict):
        yield from arrays_in(list(value.values()))
    elif hasattr(value, "__dict__"):
        yield from arrays_in(vars(value))


def _bytes_per_row(buffers: list[mx.array]) -> int:
    return sum(buffer.nbytes // buffer.shape[2] for buffer in buffers)
