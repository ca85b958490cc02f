"""The two things a client can ask for, and its handle on either while that runs."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Protocol

from ds4.chat.conversation import Chat, Infill
from ds4.engine.request import Sampling


@dataclass(frozen=True, kw_only=True)
class Generation:
    sampling: Sampling = field(default_factory=Sampling)
    max_tokens: int | None = None
    """Lowered to the tokens that are left in the context. 0 only fills the cache, when idle."""
    min_tokens: int = 0
    """No stop token is drawn before the reply is this long."""
    stop: tuple[str, ...] = ()
    n: int = 1
    logprobs: int | None = None
    """None reports none; 0 only each token's own; more adds that many alternatives."""
    scores_prompt: bool = False
    """`logprobs` also covers the prompt, which is then computed anew, and the stop token."""
    ignore_eos: bool = False
    prediction: str = ""
    """Text that the reply is expected to repeat much of. It only changes the speed."""


@dataclass(frozen=True)
class ChatRequest:
    chat: Chat
    generation: Generation = Generation()
    context: Sequence[int] | None = None
    """Set if the client holds the conversation as tokens: an earlier prompt and its reply.

    Its next prompt will start with this one's own tokens, so nothing is rebuilt for it.
    """


@dataclass(frozen=True)
class CompletionRequest:
    prompt: str | Sequence[int] | Infill
    """No chat template is applied. In a string, a control token's spelling is that token."""
    generation: Generation = Generation()
    group: object | None = field(default=None, compare=False)
    """Requests that share one take turns with others as a single request."""


class Handle(Protocol):
    def close(self) -> None:
        """Call once the last byte is sent or the client has gone. Never blocks.

        It cancels what still runs. Only then does the turn's background work begin.
        """

    def answer_now(self) -> None:
        """Closes each choice's thought at its next token, or as it opens. Never blocks."""
