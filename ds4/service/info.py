"""What clients are told about the loaded model."""

from dataclasses import dataclass

from ds4.kernels.verdict import Verdict


@dataclass(frozen=True)
class StopToken:
    id: int
    text: str
    sources: tuple[str, ...]


@dataclass(frozen=True, kw_only=True)
class ModelInfo:
    name: str
    """The hub name, or the last part of a folder's path."""
    aliases: tuple[str, ...] = ()
    """More names to list it under. It answers to any name."""
    created: int
    """When it was loaded, in seconds since the epoch."""
    architecture: str
    parameters: int
    quantization: str | None
    weight_bytes: int
    context: int
    vocabulary: int
    thinks: bool
    thinking: str
    """Whether and how the model thinks, in words."""
    tool_format: str
    """A sample call, and where its format comes from."""
    kernels: str
    verdicts: tuple[Verdict, ...] = ()
    stop_tokens: tuple[StopToken, ...]
    stop_warnings: tuple[str, ...]
    """Where the model's files disagree, or name a token that does not exist."""
