"""Keeps the recurrent state of sequences that decode together in one array for each layer.

A step then costs the same launches for any number of sequences. State is copied only when the set
of sequences changes.
"""

import weakref
from collections.abc import Sequence
from typing import Any

import mlx.core as mx
from mlx_lm.models.cache import ArraysCache

LayerState = list[Any]
"""What one layer's ArraysCache holds: arrays with a row for each sequence, or None."""


class Stack:
    def __init__(self, layers: list[LayerState], members: Sequence["RecurrentState"]) -> None:
        self.layers = layers
        """Each pass replaces these."""
        self.size = len(members)
        self.members = weakref.WeakSet(members)

    def rows(self, layer: int, start: int, end: int) -> LayerState:
        """Views, which keep the whole stack alive."""
        return [None if array is None else array[start:end] for array in self.layers[layer]]


class RecurrentState:
    """One sequence's recurrent layers. They are in their own caches, or in a row of a stack."""

    def __init__(self, caches: Sequence[ArraysCache]) -> None:
        self.caches: Sequence[Any] = caches
        """They hold only None while the state is in a stack."""
        self.stack: Stack | None = None
        self.row = 0
        self._layers = {id(cache): layer for layer, cache in enumerate(caches)}

    def layer_of(self, cache: ArraysCache) -> int:
        return self._layers[id(cache)]

    def read(self, cache: Any) -> LayerState:
        """The state of that layer cache, which may be a view of a stack."""
        if self.stack is None or id(cache) not in self._layers:
            state: LayerState = cache.cache
            return state
        return self.stack.rows(self.layer_of(cache), self.row, self.row + 1)

    def leave(self) -> None:
        """Leaves the stack, if any, without a copy. The caller must go on to replace the state."""
        if self.stack is not None:
            for cache in self.caches:
                cache.cache = self.read(cache)
            self.stack.members.remove(self)
            self.stack = None

    def compact(self) -> None:
        """Starts to copy the state into buffers that keep nothing else alive. Does not wait."""
        self.leave()
        arrays = []
        for cache in self.caches:
            cache.cache = compacted(cache.cache)
            arrays += [part for part in cache.cache if isinstance(part, mx.array)]
        if arrays:
            mx.async_eval(arrays)


def compacted(state: Sequence[Any]) -> LayerState:
    """Copies only the arrays that are slices of larger ones."""
    return [mx.contiguous(part) if isinstance(part, mx.array) else part for part in state]


def regroup(together: Sequence[RecurrentState], apart: Sequence[RecurrentState]) -> Stack | None:
    """Before a pass, puts `together` in one stack, and takes each of `apart` out of any.

    A stack that holds exactly `together` is kept, in whatever order it has them. Otherwise the
    rows are in the order given. A sequence that would be left behind in an old stack gets a copy
    of its row, so that the stack is freed.
    """
    old = {state.stack for state in (*together, *apart) if state.stack is not None}
    stack = _stack_of(together) if together else None
    for state in apart:
        state.leave()
    for abandoned in old - {stack}:
        for state in list(abandoned.members):
            state.compact()
    return stack


def _stack_of(states: Sequence[RecurrentState]) -> Stack:
    stack = states[0].stack
    if stack and stack.size == len(states) and all(state.stack is stack for state in states):
        return stack
    runs = _runs(states)
    layers = []
    for layer in range(len(states[0].caches)):
        pieces = [
            first.stack.rows(layer, first.row, first.row + count)
            if first.stack
            else first.caches[layer].cache
            for first, count in runs
        ]
        slots = zip(*pieces, strict=True)
        layers.append([None if slot[0] is None else mx.concatenate(list(slot)) for slot in slots])
    stack = Stack(layers, states)
    for row, state in enumerate(states):
        if state.stack is not None:
            state.stack.members.remove(state)
        else:
            for cache in state.caches:
                cache.cache = [None] * len(cache.cache)
        state.stack, state.row = stack, row
    return stack


def _runs(states: Sequence[RecurrentState]) -> list[tuple[RecurrentState, int]]:
    """Neighbours in an old stack move as one piece. Returns each piece's first state and size."""
    runs = [(states[0], 1)]
    for state in states[1:]:
        first, count = runs[-1]
        if state.stack is not None and (state.stack, state.row) == (first.stack, first.row + count):
            runs[-1] = first, count + 1
        else:
            runs.append((state, 1))
    return runs
