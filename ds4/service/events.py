"""The one event stream behind every API.

Each of a request's `n` choices yields Started, any Progress and PromptScored, then Output and
Scored events, and ends with one Finished or Failed. Choices interleave. A choice may fail before
it starts.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from ds4.chat.conversation import Message
from ds4.chat.output.deltas import Delta
from ds4.engine.request import DraftCounts
from ds4.errors import Ds4Error

FinishReason = Literal["stop", "length", "tool_calls"]


@dataclass(frozen=True, kw_only=True)
class Usage:
    prompt_tokens: int
    cached_tokens: int
    """How many of the prompt's tokens came from the cache."""
    completion_tokens: int
    reasoning_tokens: int
    """How many of the completion's tokens were reasoning."""


@dataclass(frozen=True, kw_only=True)
class Timings:
    queue_seconds: float
    prefill_seconds: float
    """From admission to the first token."""
    decode_seconds: float
    """From the first token to the last, so it covers one token fewer than were generated."""


@dataclass(frozen=True, slots=True)
class Candidate:
    id: int
    data: bytes
    logprob: float


@dataclass(frozen=True)
class Started:
    choice: int
    prompt_tokens: int
    cached_tokens: int
    cache_source: str


@dataclass(frozen=True)
class Progress:
    choice: int
    computed_tokens: int


@dataclass(frozen=True)
class Output:
    choice: int
    delta: Delta
    generated_tokens: int = 0
    """The reply's tokens so far. A delta may stand for several, and a token may give none."""
    decode_seconds: float = 0.0
    """Since the first of them."""


@dataclass(frozen=True)
class Scored:
    """A token's log-probability, sent ahead of whatever Output that token completes."""

    choice: int
    token: Candidate
    top: tuple[Candidate, ...]


@dataclass(frozen=True)
class PromptScored:
    """The next tokens of the prompt. Nothing predicts the first, so its log-probability is NaN."""

    choice: int
    scores: tuple[Scored, ...]


@dataclass(frozen=True, kw_only=True)
class Finished:
    choice: int
    reason: FinishReason
    stop_string: str | None
    context_full: bool = False
    """The reason is "length", and no higher limit would have given more tokens."""
    message: Message
    """The choice's Output events, joined into one message."""
    prompt: Sequence[int] = field(default=(), repr=False)
    generated: Sequence[int] = field(default=(), repr=False)
    """The reply's tokens, without the stop token."""
    usage: Usage
    timings: Timings
    drafts: DraftCounts


@dataclass(frozen=True)
class Failed:
    choice: int
    error: Ds4Error


BeforeFirstToken = Started | Progress | PromptScored
Event = BeforeFirstToken | Output | Scored | Finished | Failed
