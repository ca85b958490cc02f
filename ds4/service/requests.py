"""The two things a client can ask for."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from ds4.chat.conversation import Chat
from ds4.engine.request import Sampling


@dataclass(frozen=True, kw_only=True)
class Generation:
    sampling: Sampling = field(default_factory=Sampling)
    max_tokens: int | None = None
    """Lowered to the tokens that are left in the context."""
    stop: tuple[str, ...] = ()
    n: int = 1
    logprobs: int | None = None
    """None reports none; 0 only each token's own; more adds that many alternatives."""
    ignore_eos: bool = False


@dataclass(frozen=True)
class ChatRequest:
    chat: Chat
    generation: Generation = Generation()


@dataclass(frozen=True)
class CompletionRequest:
    prompt: str | Sequence[int]
    """No template is applied, and text that spells a control token becomes that token."""
    generation: Generation = Generation()
