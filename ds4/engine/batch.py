"""One step's work, as the scheduler hands it to the executor, and how much prefill it may hold."""

from dataclasses import dataclass

from ds4.engine.sequence import Sequence
from ds4.speculate.draft import Draft

ALONE_SECONDS = 2.0
"""Long enough to fill the hardware, and short enough to notice a new request or a disconnect."""
SHARED_SECONDS = 0.2
"""The pause that streams see while a prompt is read beside them."""
BACKGROUND_SECONDS = 0.05
"""The most that a new request waits for a rebuild."""

_MOST_SCORES = 2048 * 16384
"""A chunk's tokens times its context. It bounds attention's memory and a GPU command's time."""


@dataclass(frozen=True, slots=True)
class Work:
    """One sequence's part of a step."""

    sequence: Sequence
    start: int
    """The position of its first token."""
    tokens: int
    """How many tokens to compute, without the draft."""
    samples: bool
    """Whether these are the sequence's last known tokens, so that the next is drawn."""
    is_decode: bool
    """Whether it is one token of a reply, and no part of a prompt."""
    draft: Draft | None = None

    @classmethod
    def of(cls, sequence: Sequence, tokens: int) -> "Work":
        samples = tokens == sequence.uncomputed and sequence.free_tokens > 0
        is_decode = samples and tokens == 1 and sequence.generated > 0
        return cls(sequence, sequence.computed, tokens, samples, is_decode)

    @property
    def end(self) -> int:
        return self.start + self.tokens


@dataclass(frozen=True, slots=True)
class StepTiming:
    seconds: float = 0.0
    layout_seconds: float = 0.0
    """The host's time to lay the pass out, before the device can start on it."""
    began_ahead: bool = False
    """Whether the step before still had its tokens in flight."""
    ended_ahead: bool = False


class ChunkSizer:
    """Sizes prefill chunks by how long the latest ones took."""

    def __init__(self, tile: int, longest_chunk: int, tokens_per_second: float) -> None:
        """Chunks are whole tiles, since part of a tile takes the device as long as all of it."""
        self.shortest = min(tile, longest_chunk)
        self._longest = longest_chunk
        self._tokens_per_second = tokens_per_second

    def chunk(self, seconds: float, context: int) -> int:
        """How many tokens take about that long, after `context` earlier ones."""
        tokens = min(int(self._tokens_per_second * seconds), _MOST_SCORES // max(context, 1))
        return min(max(tokens - tokens % self.shortest, self.shortest), self._longest)

    def record(self, tokens: int, seconds: float) -> None:
        if tokens >= self.shortest:
            self._tokens_per_second = (self._tokens_per_second + tokens / seconds) / 2
