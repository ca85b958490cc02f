"""What the prefix cache is told and what it reports, as plain data that any thread may hold."""

from dataclasses import dataclass
from typing import Literal

from ds4.tokens import ModelInput, Tokens

Source = Literal["none", "memory", "rebuild", "running", "disk"]


@dataclass(eq=False)
class Rebuild:
    owner: int
    """The number of the sequence whose turn has just ended."""
    prompt: Tokens
    """The keys of that turn's prompt."""
    prefix: ModelInput
    """What the next turn's prompt is predicted to start with."""
    marks: set[int]
    """Where in the prefix later prompts are likely to branch."""
    keeps_reply: bool = False
    """Whether the reply was cut short, so that the client may also ask for the rest of it."""
    reached: int = 0


@dataclass(frozen=True, kw_only=True)
class Resume:
    """How much of a prompt was already computed."""

    cached: int
    source: Source
    diverged: int | None = None
    """Where the prompt left the closest saved sequence, if it left it before that one's end."""


@dataclass(frozen=True, kw_only=True)
class CacheStatus:
    checkpoints: int = 0
    checkpoint_bytes: int = 0
    disk_bytes: int = 0
    rebuilds_queued: int = 0
    rebuilt_tokens: int = 0
    rebuilt_tokens_used: int = 0
    rebuilt_tokens_wasted: int = 0
