"""A request to a server, and the reply or failure that came of it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

Message = Mapping[str, object]

# Speculation sends a few tokens in one chunk. Beyond this, the stream is being held back.
_MOST_TOKENS_PER_CHUNK = 16
_PHRASE_WORDS = 6
# A reply with a smaller share of distinct phrases is going round in a loop.
_LOOP_SHARE = 0.8


@dataclass(frozen=True)
class Prompt:
    content: str | tuple[Message, ...]
    """Text goes to /v1/completions, messages to /v1/chat/completions."""
    max_tokens: int
    think: bool = False
    thinking_budget: int | None = None
    ignore_eos: bool = True
    tools: tuple[Mapping[str, object], ...] = ()
    fields: Mapping[str, object] = field(default_factory=dict)
    """More fields for the request's body."""

    @property
    def is_chat(self) -> bool:
        return not isinstance(self.content, str)


def user(text: str) -> tuple[Message, ...]:
    return ({"role": "user", "content": text},)


@dataclass(frozen=True)
class Call:
    id: str
    name: str
    arguments: str


@dataclass(frozen=True, kw_only=True)
class TimedReply:
    """Times are on the client's clock. Counts are the server's, from `usage`."""

    sent_at: float
    first_at: float
    last_at: float
    ended_at: float
    chunks: int
    """How many of the stream's chunks carried text or a piece of a call."""
    answer: str
    reasoning: str
    finish_reason: str | None
    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int | None
    drafted_tokens: int | None = None
    """Accepted drafts, where the server reports them."""
    pooled_tokens: int | None = None
    """Drafts that drew on earlier requests, accepted or not, where the server reports them."""
    calls: tuple[Call, ...] = ()
    opens_with_whole_call: bool = False
    """Whether nothing came before a complete call, whose writing the first token then includes."""
    model: str | None = None
    fingerprint: str | None = None

    @property
    def first_token_seconds(self) -> float:
        return self.first_at - self.sent_at

    @property
    def total_seconds(self) -> float:
        return self.ended_at - self.sent_at

    @property
    def tail_seconds(self) -> float:
        """The wait between the last token and the end of the response."""
        return self.ended_at - self.last_at

    @property
    def computed_tokens(self) -> int | None:
        """The prompt's tokens that the request waited for, where the server reports its cache."""
        return None if self.cached_tokens is None else self.prompt_tokens - self.cached_tokens

    @property
    def prefill_rate(self) -> float:
        return (self.prompt_tokens - (self.cached_tokens or 0)) / self.first_token_seconds

    @property
    def decode_rate(self) -> float | None:
        return self._rate_until(self.last_at)

    @property
    def wall_rate(self) -> float | None:
        """The generation rate that a caller feels: it includes the wait after the last token."""
        return self._rate_until(self.ended_at)

    @property
    def buffered(self) -> bool:
        steps = self.completion_tokens - (self.drafted_tokens or 0)
        return steps > _MOST_TOKENS_PER_CHUNK * self.chunks

    @property
    def drafted_percent(self) -> float | None:
        if self.drafted_tokens is None or not self.completion_tokens:
            return None
        return 100 * self.drafted_tokens / self.completion_tokens

    @property
    def thought(self) -> bool:
        """Some servers leave the reasoning in the answer, with its tags."""
        return bool(self.reasoning.strip()) or "think>" in self.answer

    @property
    def phrases(self) -> list[tuple[str, ...]]:
        """Every run of six words."""
        words = f"{self.reasoning} {self.answer}".split()
        return [tuple(words[i : i + _PHRASE_WORDS]) for i in range(len(words) - _PHRASE_WORDS + 1)]

    @property
    def drafted_loop(self) -> bool:
        """Whether the model repeated itself on a server that drafted.

        A server that does not report its drafts shows them by sending several tokens a chunk.
        """
        phrases = self.phrases
        in_bursts = self.drafted_tokens is None and self.completion_tokens > 2 * self.chunks
        loops = len(set(phrases)) < _LOOP_SHARE * len(phrases)
        return loops and (bool(self.drafted_tokens) or in_bursts)

    def _rate_until(self, moment: float) -> float | None:
        if self.chunks < 2 or self.buffered or moment <= self.first_at:
            return None
        # The first token was made before the interval began.
        return (self.completion_tokens - 1) / (moment - self.first_at)


@dataclass(frozen=True)
class Failure:
    kind: Literal["refused", "broken", "deadline", "unparsed"]
    """A 4xx status is "refused". A reply that ds4-bench could not read is "unparsed"."""
    message: str
    body: str = ""
