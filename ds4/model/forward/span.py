"""The unit of work: prefill, decode and rebuild are all some tokens on some cache."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import mlx.core as mx

from ds4.model.forward.images import PromptImages
from ds4.model.state.cache import Mark, SequenceCache

LONGEST_PACKED = 64
"""In tokens. A longer span fills the hardware by itself, and is faster in the stock layout."""


@dataclass(frozen=True, slots=True)
class Span:
    cache: SequenceCache
    tokens: Sequence[int] | mx.array
    """An array may still be lazy, which lets a step be queued behind the one that samples it."""
    logits: int = 1
    """How many of the last tokens need logits."""
    stops: Sequence[int] = ()
    """Ascending counts of tokens, from 1 to all of them, after which a mark is wanted."""
    parents: Sequence[int] | None = None
    """Makes the span a tree: the parent row of each row but the first. See Runner.can_branch."""
    images: PromptImages | None = None
    """Of its whole sequence. Text needs them too, since they may move its position."""

    def __len__(self) -> int:
        return len(self.tokens)

    @property
    def inner_stops(self) -> Sequence[int]:
        """The stops before its end, whose state the cache no longer has after the pass."""
        return self.stops[:-1] if self.stops and self.stops[-1] == len(self) else self.stops

    @property
    def shift(self) -> int:
        """Its rotary position less its position in the cache."""
        return self.images.shift(self.cache.length) if self.images else 0

    def lineages(self) -> list[list[int]]:
        """For a tree: each row's ancestors from the root down, and then itself."""
        lineages = [[0]]
        for row, parent in enumerate(self.parents or (), 1):
            lineages.append([*lineages[parent], row])
        return lineages

    def depths(self) -> Sequence[int]:
        if self.parents is None:
            return range(len(self))
        return [len(lineage) - 1 for lineage in self.lineages()]


@dataclass(frozen=True)
class Step:
    """A forward pass, not yet evaluated. The spans' caches have already moved on."""

    logits: mx.array | None
    """[wanted rows, vocabulary], in the order of the spans.

    It is enough to evaluate these: no lazy state then piles up in the caches.
    """
    marks: list[list[Mark]]
    """For each span, one per stop. A mark costs nothing until it is kept or rewound to."""
    caches: Sequence[SequenceCache]

    @cached_property
    def state(self) -> list[mx.array]:
        """The caches' buffers, to evaluate a pass that has no logits, or to wait for all of one.

        Do not name them in a decode step's `mx.async_eval`. MLX holds a named array until the
        step ends, and the next step's write would then copy it.
        """
        return [array for cache in self.caches for array in cache.arrays()]
