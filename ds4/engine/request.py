"""What the engine is asked to do and what it reports, as plain data."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal, Protocol

import numpy as np
from numpy.typing import NDArray

from ds4.cache.messages import Resume
from ds4.errors import Ds4Error
from ds4.speculate.draft import NO_DRAFT, Draft
from ds4.tokens import ModelInput

if TYPE_CHECKING:
    from ds4.speculate.lookup.sources import Sources

Reason = Literal["stop", "length", "cancelled"]


@dataclass(frozen=True, kw_only=True)
class Sampling:
    """How tokens are drawn. A None takes the model's generation config, or else is neutral."""

    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    """0 keeps every token."""
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    seed: int | None = None
    """None draws fresh entropy."""


@dataclass(frozen=True)
class Token:
    id: int
    logprob: float | None = None
    top: tuple[tuple[int, float], ...] = ()


@dataclass(frozen=True)
class DraftCounts:
    rounds: int = 0
    """Steps that gave tokens after the first, with a draft or without."""
    drafted: int = 0
    accepted: int = 0
    pooled: int = 0
    """Of those drafted: the tokens that drew on other requests' text."""
    pooled_accepted: int = 0
    predicted: int = 0
    """Of those drafted: the tokens that came from the client's prediction."""
    predicted_accepted: int = 0

    def after(self, draft: Draft = NO_DRAFT, accepted: int = 0) -> "DraftCounts":
        """With one more round."""
        return DraftCounts(
            self.rounds + 1,
            self.drafted + len(draft),
            self.accepted + accepted,
            self.pooled + len(draft) * draft.pooled,
            self.pooled_accepted + accepted * draft.pooled,
            self.predicted + len(draft) * draft.predicted,
            self.predicted_accepted + accepted * draft.predicted,
        )


@dataclass(frozen=True, kw_only=True)
class Outcome:
    reason: Reason
    generated: int
    """Sampled and forced tokens, the stop token among them."""
    queue_seconds: float
    prefill_seconds: float
    """From admission to the first token."""
    decode_seconds: float
    """From the first token to the last."""
    drafts: DraftCounts
    stop_token: Token | None = None
    """The stop id that ended the reply, which the listener was not pushed."""


class Listener(Protocol):
    """Follows and steers one reply. Called on the engine thread, so it must never block.

    Exactly one of `finish` and `fail` comes last. An exception fails this request only.
    """

    def start(self, resume: Resume) -> None: ...

    def progress(self, computed: int) -> None:
        """That many prompt tokens are computed."""

    def score_prompt(self, tokens: Sequence[Token]) -> None:
        """The next prompt tokens, from the second on. Only called with `prompt_logprobs`."""

    def push(self, token: Token) -> bool:
        """Take the next token, never a stop id. True ends the reply there."""

    def take_forced(self) -> Sequence[int]:
        """Tokens that must come next in place of sampled ones. Each is pushed back in turn."""

    def allowed(self) -> NDArray[np.int32] | None:
        """The tokens that may come next, 32 to a word, lowest bit first. None allows all."""

    def inevitable(self) -> list[int]:
        """The next tokens, as far as `allowed` will leave no choice. Only used as a draft."""

    def finish(self, outcome: Outcome) -> None: ...

    def fail(self, error: Ds4Error) -> None: ...


@dataclass(frozen=True, kw_only=True)
class Request:
    prompt: Sequence[int] | ModelInput
    max_tokens: int
    """0 only computes the prompt, and leaves it in the cache."""
    sampling: Sampling = field(default_factory=Sampling)
    stop_ids: frozenset[int] = frozenset()
    min_tokens: int = 0
    """No stop id is drawn until the reply has this many tokens, unless nothing else is allowed."""
    logprobs: int | None = None
    """How many alternatives to report beside each token's own log-probability."""
    prompt_logprobs: int | None = None
    """The same for the prompt's tokens. The whole prompt is then computed, cached or not."""
    constrained: bool = False
    """Whether the listener may restrict the next token."""
    marks: Sequence[int] = ()
    """Prompt positions that later prompts are likely to branch from."""
    warm_tokens: int | None = None
    """Set to run it only while no other request does. Its `max_tokens` must be 0.

    The real request is expected to share this many leading tokens. Any that does replaces it,
    and takes its state over without a copy.
    """
    sources: "Sources | None" = None
    """What drafts may copy from. With None the engine thread indexes the prompt, and no more."""
    group: object = field(default_factory=object)
    """Requests that share it take turns with others as one. A copy by `replace` shares it."""
