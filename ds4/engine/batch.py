"""What the scheduler asks of the executor for one step, and what the step cost."""

from dataclasses import dataclass

from ds4.engine.sequence import Sequence
from ds4.speculate.draft import Draft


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
