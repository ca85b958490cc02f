"""The unit of work: prefill, decode and rebuild are all some tokens on some cache."""

from collections.abc import Sequence
from dataclasses import dataclass

import mlx.core as mx

from ds4.model.state.cache import Mark, SequenceCache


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

    def __len__(self) -> int:
        return len(self.tokens)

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


@dataclass(frozen=True, slots=True)
class Step:
    """A forward pass, not yet evaluated. The spans' caches have already moved on."""

    logits: mx.array | None
    """[wanted rows, vocabulary], in the order of the spans."""
    marks: list[list[Mark]]
    """For each span, one per stop."""
    state: list[mx.array]
    """To evaluate with the logits: lazy cache state would pile up buffers without end."""
