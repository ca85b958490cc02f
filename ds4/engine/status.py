"""A snapshot of the engine that any thread may read."""

from dataclasses import dataclass

from ds4.cache.messages import CacheStatus
from ds4.kernels.verdict import Verdict
from ds4.tokens import VisionFamily


@dataclass(frozen=True, kw_only=True)
class Status(CacheStatus):
    stalled_seconds: float = 0.0
    """How long the current step has been running. 0 when idle."""
    healthy: bool = True
    running: int = 0
    waiting: int = 0
    forwarded_tokens: int = 0
    encoded_images: int = 0
    """How often the vision tower has run. Each tile of an image counts."""

    budget_bytes: int = 0
    weight_bytes: int = 0
    live_bytes: int = 0
    gpu_bytes: int | None = None
    """What MLX has allocated on the GPU. None without one."""


@dataclass(frozen=True, kw_only=True)
class Profile:
    """The facts about the loaded model."""

    architecture: str
    parameters: int
    quantization: str | None
    weight_bytes: int
    vocabulary: int
    context: int
    kernels: str
    verdicts: tuple[Verdict, ...]
    vision: VisionFamily | None = None
    """The family whose images the model takes, or None if it takes none."""
    context_beside_tower: int | None = None
    """What the memory budget leaves of `context` once the model has been shown an image."""
    vision_refusal: str = "it has no vision tower"
    """Why it takes none, as a clause that can follow "this model cannot see images:"."""
