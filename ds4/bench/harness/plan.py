"""How much each suite does. Lengths are in tokens."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Plan:
    repeats: int = 3
    """Fresh requests behind each median."""
    short_prompt: int = 70
    prompt_lengths: tuple[int, ...] = (70, 250, 1000, 2500, 6000)
    reply_tokens: int = 128
    callers: tuple[int, ...] = (1, 2, 4, 8)
    thinking_tokens: int = 1024
    cliff_contexts: tuple[int, ...] = (512, 1024, 2048, 4096)
    conversation_tokens: int = 2000
    pause_seconds: float = 3.0
    sustained_tokens: int = 2000
    sample_seconds: float = 0.25


QUICK = Plan(
    repeats=1,
    prompt_lengths=(70, 250, 1000),
    reply_tokens=48,
    thinking_tokens=256,
    cliff_contexts=(512, 1024),
    conversation_tokens=500,
    pause_seconds=1.5,
    sustained_tokens=256,
)
