"""Lowers rank 0's budget so that no rank runs out, since only rank 0's caches are counted."""

from collections.abc import Sequence
from dataclasses import dataclass

from ds4.model.state.cache import Footprint

_LENGTHS = (1, 1 << 10, 1 << 14, 1 << 20)
_MARKS = (0, 12)


@dataclass(frozen=True)
class RankMemory:
    free_bytes: int
    """A rank's budget, less its weights."""
    footprint: Footprint


def tightest(ranks: Sequence[RankMemory]) -> int:
    """The bytes that rank 0 may fill. In a pipeline, other ranks' caches may grow faster."""
    return min(int(rank.free_bytes / _ratio(rank.footprint, ranks[0].footprint)) for rank in ranks)


def _ratio(other: Footprint, own: Footprint) -> float:
    def need(footprint: Footprint, tokens: int, marks: int) -> int:
        return footprint.cache_bytes(tokens) + marks * footprint.mark_bytes(tokens)

    ratios = (need(other, t, m) / max(1, need(own, t, m)) for t in _LENGTHS for m in _MARKS)
    # Never below 1, since working space does not shrink with the cache.
    return max(1, *ratios)
