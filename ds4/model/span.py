"""The unit of work: prefill, decode and rebuild are all some tokens on some cache."""

from collections.abc import Sequence
from dataclasses import dataclass

import mlx.core as mx

from ds4.model.cache import Mark, SequenceCache


@dataclass(frozen=True, slots=True)
class Span:
    cache: SequenceCache
    tokens: Sequence[int] | mx.array
    """An array may still be lazy, which lets a step be queued behind the one that samples it."""
    logits: int = 1
    """How many of the last tokens need logits."""
    stops: Sequence[int] = ()
    """Ascending counts of tokens, from 1 to all of them, after which a mark is wanted."""

    def __len__(self) -> int:
        return len(self.tokens)


@dataclass(frozen=True, slots=True)
class Step:
    """A forward pass, not yet evaluated. The spans' caches have already moved on."""

    logits: mx.array | None
    """[wanted rows, vocabulary], in the order of the spans."""
    marks: list[list[Mark]]
    """For each span, one per stop."""
    state: list[mx.array]
    """To evaluate with the logits: lazy cache state would pile up buffers without end."""
