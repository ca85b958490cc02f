"""How a model is loaded and run. The commands' flags map one to one onto these fields."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal


@dataclass(frozen=True, kw_only=True)
class Settings:
    model: str | None = None
    """A folder or a hub name. None is the default model for this machine."""
    trust_remote_code: bool = False
    context: int | None = None
    """None is the model's own, as far as memory allows."""
    max_tokens: int | None = None
    """The reply limit of requests that set none."""
    think: bool = True
    """Whether a thinking model thinks when the request does not say."""
    kernels: Literal["auto", "off"] = "auto"
    threads: int | None = None
    max_batch: int = 16
    prefill_chunk: int = 2048
    """The most prompt tokens in one step."""
    step_timeout: float = 300
    """Seconds after which a step counts as stuck, and the requests that wait on it fail."""
    memory_mb: int | None = None
    """The budget for weights, live caches and checkpoints. None derives it from the machine."""
    wire_memory: bool = True
    checkpoint_mb: int | None = None
    """The most that checkpoints may fill. 0 keeps none; None derives it from the budget."""
    rebuild: Literal["background", "lazy"] = "background"
    trace: Path | None = None
