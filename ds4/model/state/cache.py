"""One sequence's live state: the model's own layer caches, and marks to go back to."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import mlx.core as mx
from mlx_lm.models.cache import ArraysCache, CacheList

from ds4.kernels.ops import Ops
from ds4.model.state.layer_state import Rows, State, Stateful, arrays_in, capacity_for, wrap
from ds4.model.state.stack import RecurrentState

_MakeLayers = Callable[[], list[Any]]


class Mark:
    """What the window and recurrent layers held at a position. Immutable, so forks share it."""

    def __init__(
        self, position: int, states: tuple[State, ...] | Callable[[], tuple[State, ...]]
    ) -> None:
        """Given a function for its states, a mark calls it when they are first needed."""
        self.position = position
        self._states = states

    @property
    def states(self) -> tuple[State, ...]:
        """One for each of `SequenceCache.stateful`."""
        if callable(self._states):
            self._states = self._states()
        return self._states

    def arrays(self) -> list[mx.array]:
        return list(arrays_in(self.states))

    @cached_property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self.arrays())


@dataclass(frozen=True)
class Footprint:
    """What a sequence will need, known before anything is allocated for it."""

    growing: tuple[tuple[int, int], ...]
    """For each layer that only grows: bytes per row, and tokens per row."""
    bounded: tuple[tuple[int, int], ...]
    """For each window or recurrent layer: bytes per token, and the most tokens it holds."""

    def row_bytes(self, tokens: int) -> int:
        """The growing layers' rows, without spare capacity."""
        return sum(size * (tokens // stride) for size, stride in self.growing)

    def mark_bytes(self, tokens: int) -> int:
        return sum(size * min(tokens, most) for size, most in self.bounded)

    def cache_bytes(self, tokens: int) -> int:
        grown = sum(size * capacity_for(tokens // stride + 1) for size, stride in self.growing)
        return grown + self.mark_bytes(capacity_for(tokens + 1))


class SequenceCache:
    """All that the layers hold for one sequence. It has one owner at a time, on the MLX thread."""

    def __init__(self, make_layers: _MakeLayers, ops: Ops, make_head: _MakeLayers = list) -> None:
        self._blank: Callable[[], SequenceCache]
        self._blank = partial(SequenceCache, make_layers, ops, make_head)
        self.layers = make_layers()
        self.head_layers = make_head()
        """The layer caches of a draft head. The model never sees them."""
        self.length = 0
        self.marks: dict[int, Mark] = {}
        self.recurrent = RecurrentState(
            [cache for cache in _leaves(self.layers) if type(cache) is ArraysCache]
        )
        leaves = _leaves(self.layers + self.head_layers)
        self.parts = [wrap(cache, ops, self.recurrent) for cache in leaves]
        self.growing = [part for part in self.parts if isinstance(part, Rows)]
        self.stateful: list[Stateful] = [part for part in self.parts if not isinstance(part, Rows)]

    def arrays(self) -> list[mx.array]:
        """The buffers of the live state. Those of a stack are shared with other sequences."""
        return self._own_arrays() + self._stacked_arrays()

    @property
    def nbytes(self) -> int:
        """The live buffers, or its share of them, without the marks."""
        sharing = self.recurrent.stack.size if self.recurrent.stack else 1
        stacked = sum(array.nbytes for array in self._stacked_arrays())
        return sum(array.nbytes for array in self._own_arrays()) + stacked // sharing

    def compact(self) -> None:
        """Call before the cache is set aside, so that it keeps no more alive than `nbytes`.

        Starts to copy its recurrent state out of the batch that it ran in, and does not wait.
        """
        self.recurrent.compact()

    def footprint(self) -> Footprint:
        """Measured from the buffers, so the cache must have seen a token."""
        return Footprint(
            tuple((part.bytes_per_row(), part.stride) for part in self.growing),
            tuple((part.bytes_per_token(), part.rows) for part in self.stateful),
        )

    def grow(self, tokens: int) -> None:
        """Allocates for a whole prompt. Otherwise a cache would copy itself at every chunk."""
        for rows in self.growing:
            rows.grow(tokens)

    def mark(self) -> Mark:
        """A mark at the end. Until it is evaluated, the next write has to copy the windows."""
        return Mark(self.length, tuple(part.snapshot() for part in self.stateful))

    def resumable(self, limit: int) -> int:
        """The furthest position up to `limit` that this cache can go on from."""
        if limit >= self.length or not self.stateful:
            return min(limit, self.length)
        return max((position for position in self.marks if position <= limit), default=0)

    def mark_at(self, position: int) -> Mark:
        """The mark for a position that `resumable` gave."""
        if not self.stateful:
            return Mark(position, ())
        if position == 0:
            return self.sound_mark(0)
        if position in self.marks:
            return self.marks[position]
        assert position == self.length, "a stateful cache resumes only at a mark or at its end"
        return self.mark()

    def sound_mark(self, limit: int) -> Mark:
        """The furthest mark up to `limit` that does not rely on the live state."""
        if not self.stateful:
            return Mark(min(limit, self.length), ())
        position = max((at for at in self.marks if at <= limit), default=0)
        return self.marks.get(position) or self._blank().mark()

    def rewind(self, mark: Mark) -> None:
        """Goes back to a mark of this sequence, and drops the marks after it."""
        for rows in self.growing:
            rows.trim(mark.position)
        for part, state in zip(self.stateful, mark.states, strict=True):
            part.restore(state, mark.position)
        self.length = mark.position
        self.marks = {at: kept for at, kept in self.marks.items() if at <= mark.position}

    def keep_rows(self, start: int, rows: Sequence[int]) -> None:
        """Of the tokens from `start` on, keep only these. For a cache with no stateful layer."""
        if rows[-1] >= len(rows):
            sources = mx.array(list(rows)) + start
            for buffer in self.arrays():
                buffer[..., start : start + len(rows), :] = buffer[..., sources, :]
        self.rewind(Mark(start + len(rows), ()))

    def fork(self, mark: Mark) -> "SequenceCache":
        """A copy that ends at the mark. This cache stays as it is."""
        fork = self._blank()
        for own, copied in zip(self.growing, fork.growing, strict=True):
            if buffers := own.arrays():
                copied.fill(*buffers, rows=own.rows_at(mark.position))
        fork.marks = self.marks
        fork.rewind(mark)
        # Until the copy has run, it holds the buffers of both caches, and the next write to
        # either would copy them once more.
        mx.eval(fork.arrays())
        return fork

    def keep(self, mark: Mark) -> None:
        """Adds the mark to `marks`, and starts to evaluate it."""
        if self.stateful:
            self.marks[mark.position] = mark
            mx.async_eval(mark.arrays())

    def _own_arrays(self) -> list[mx.array]:
        return [array for part in self.parts for array in part.arrays()]

    def _stacked_arrays(self) -> list[mx.array]:
        return list(arrays_in(self.recurrent.stack.layers)) if self.recurrent.stack else []


def _leaves(caches: Sequence[Any]) -> Iterator[Any]:
    for cache in caches:
        if isinstance(cache, CacheList):
            yield from _leaves(cache.caches)
        elif cache is not None:
            yield cache
