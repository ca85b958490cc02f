"""How much each suite does. Lengths are in tokens, unless their names say otherwise."""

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
    agent_system_characters: int = 12000
    """With the tools. Tokens would make the text depend on the server that counts them."""
    agent_file_functions: int = 20
    agent_reply_tokens: int = 512
    agent_tools_as_text: bool = False
    tool_seconds: float = 0.2
    """How long the agent's tools take to run."""
    reading_seconds: float = 10.0
    """How long the agent's user takes to read its answer and type again."""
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
    agent_system_characters=4000,
    agent_file_functions=5,
    agent_reply_tokens=192,
    reading_seconds=4.0,
    sustained_tokens=256,
)
