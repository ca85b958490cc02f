"""What can be told of a model without loading it. The server names it, so it imports no MLX."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

Origin = Literal["folder", "hub", "ds4", "lm-studio"]
Kind = Literal["chat", "embedding", "reranker"]


@dataclass(frozen=True, kw_only=True)
class LocalModel:
    name: str
    path: Path
    kind: Kind
    weight_bytes: int
    """Without a vision or audio tower."""
    modified: float
    """In seconds since the epoch."""
    architecture: str
    context: int | None
    quantization: str | None
    parameters: int
    aliases: tuple[str, ...] = ()
    origin: Origin = "folder"
    sees: bool = False
    """Whether its files hold a vision tower that ds4 can use. A load may yet find it damaged."""
