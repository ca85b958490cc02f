"""How one model divides its memory: weights, working space, live caches and checkpoints."""

import logging
from bisect import bisect_right
from dataclasses import dataclass, replace
from functools import cached_property

from ds4.errors import ModelError
from ds4.model.memory import MB, Allowance
from ds4.model.state.cache import Footprint
from ds4.settings import Settings

log = logging.getLogger(__name__)

_CONTEXT_IF_UNSTATED = 131072
_MOST_SCRATCH_BYTES = 6144 * MB
_MOST_DRAFT_ROWS = 63
_MARKS = range(2, 13)


@dataclass(frozen=True)
class StoreLimits:
    share: int
    """Bytes that the older checkpoints compete for. The latest ones have half as much again to
    themselves. Each of the two groups may keep one checkpoint that is larger than its part."""
    most: int
    """Bytes that the store never exceeds."""
    marks: int
    """For each checkpoint."""


@dataclass(frozen=True)
class Budget:
    allowance: Allowance
    footprint: Footprint
    drafting_bytes: int = 0
    """What drafters hold for each running sequence."""

    @property
    def total_bytes(self) -> int:
        """It falls when the process loads another model, and rises when that one closes."""
        return self.allowance.total_bytes

    @property
    def weight_bytes(self) -> int:
        return self.allowance.weight_bytes

    @property
    def scratch_bytes(self) -> int:
        """For a step's activations and MLX's buffer pool."""
        return min((self.total_bytes - self.weight_bytes) // 4, _MOST_SCRATCH_BYTES)

    @property
    def cache_bytes(self) -> int:
        """For live caches and checkpoints."""
        return self.total_bytes - self.weight_bytes - self.scratch_bytes

    def cache_bytes_beside(self, weight_bytes: int) -> int:
        """`cache_bytes` with that many more bytes of weights, and no other model loaded."""
        alone = replace(self.allowance, weight_bytes=self.weight_bytes + weight_bytes, fixed=True)
        return replace(self, allowance=alone).cache_bytes

    @cached_property
    def _most_cache_bytes(self) -> int:
        """Limits that are set once derive from it."""
        return self.cache_bytes_beside(0)

    @property
    def marks(self) -> int:
        """How many marks a sequence may hold. One can run to hundreds of megabytes."""
        size = max(1, self.footprint.mark_bytes(_CONTEXT_IF_UNSTATED))
        return min(max(self._most_cache_bytes // 8 // size, _MARKS.start), _MARKS[-1])

    def sequence_bytes(self, tokens: int) -> int:
        """The most that a sequence of this length needs."""
        marks = self.marks * self.footprint.mark_bytes(tokens)
        return self.footprint.cache_bytes(tokens) + marks + self.drafting_bytes

    def draft_rows(self, sequences: int, replays: bool) -> int:
        """The most draft tokens in a step of that many sequences.

        Rolling back holds one more recurrent state for each sequence if the model `replays` the
        accepted tokens from it, and otherwise one for each draft token.
        """
        states = self.scratch_bytes // 2 // max(1, self.footprint.mark_bytes(1))
        if replays:
            return _MOST_DRAFT_ROWS if sequences <= states else 0
        return min(_MOST_DRAFT_ROWS, states)

    def context(self, wanted: int | None, own: int | None) -> int:
        """The longest sequence to accept. One of that length always fits when it runs alone."""
        if wanted == 1:
            raise ModelError("a context of 1 token has no room for both a prompt and a reply")
        tokens = wanted or own or _CONTEXT_IF_UNSTATED
        if own and tokens > own:
            log.warning("Context of %d tokens cut to the model's own %d", tokens, own)
            tokens = own
        fits = self.longest(tokens)
        if fits < 2:
            most = self.allowance.most_bytes
            raise ModelError(
                f"the weights take {self.weight_bytes / MB:.0f} MB of a {most / MB:.0f} MB memory "
                "budget, which leaves no room for a cache; raise --memory-mb or use a smaller model"
            )
        if fits < tokens:
            level = logging.WARNING if wanted else logging.INFO
            log.log(level, "Context of %d tokens cut to the %d that fit in memory", tokens, fits)
        return fits

    def longest(self, most_tokens: int, more_weight_bytes: int = 0) -> int:
        """The longest sequence that fits alone, if the weights grow by that many bytes."""
        cache_bytes = self.cache_bytes_beside(more_weight_bytes)
        return bisect_right(range(1, most_tokens + 1), cache_bytes, key=self.sequence_bytes)

    def store_limits(self, settings: Settings, own_context: int | None) -> StoreLimits:
        if settings.checkpoint_mb is not None:
            most = min(settings.checkpoint_mb * MB, self._most_cache_bytes)
            return StoreLimits(most * 2 // 3, most, self.marks)
        # An idle server should not sit on all the memory it may use under load.
        share = min(
            self._most_cache_bytes // 4, self.sequence_bytes(own_context or _CONTEXT_IF_UNSTATED)
        )
        return StoreLimits(share, self._most_cache_bytes, self.marks)
