"""What clients are told about the loaded model."""

from dataclasses import dataclass

from ds4.chat.output.stops import StopId
from ds4.engine.status import Profile


@dataclass(frozen=True, kw_only=True)
class ModelInfo(Profile):
    name: str
    """The hub name, or the last part of a folder's path."""
    aliases: tuple[str, ...] = ()
    """More names to list it under. It answers to any name."""
    created: int
    """When it was loaded, in seconds since the epoch."""
    max_batch: int
    thinks: bool
    can_infill: bool
    thinking: str
    """Whether and how the model thinks, in words."""
    tool_format: str
    """A sample call, and where its format comes from."""
    stop_tokens: tuple[StopId, ...]
    stop_warnings: tuple[str, ...]
    """Where the model's files disagree, or name a token that does not exist."""

    @property
    def sees(self) -> bool:
        return self.vision is not None
