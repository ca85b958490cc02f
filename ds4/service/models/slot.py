"""What the pool knows of one model, and the status of several together."""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass, field, fields, replace
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

from ds4.engine.status import Status
from ds4.model.library.local_model import LocalModel
from ds4.service.info import ModelInfo
from ds4.service.models.eviction import Demand
from ds4.service.service import Service

if TYPE_CHECKING:  # It imports MLX, which the server must not reach.
    from ds4.service.encoders.service import EncoderService

Loaded: TypeAlias = "Service | EncoderService"
State = Literal["unloaded", "loading", "loaded", "unloading"]

_SAME_FOR_ALL = ("stalled_seconds", "disk_bytes", "gpu_bytes")
"""Of these, several models together have the largest value. The other figures add up."""


@dataclass(eq=False)
class Slot:
    """A model that has been asked for. Only the pool changes it."""

    model: LocalModel
    state: State = "unloaded"
    loaded: "Loaded | None" = None
    info: ModelInfo | None = None
    """A chat model's, which outlasts its unloading."""
    weight_bytes: int | None = None
    """As measured at the last load. The files' size is only a guess at it."""
    keep_seconds: float = math.inf
    used_at: float = 0.0
    leases: set[object] = field(default_factory=set)
    is_checked: bool = False
    is_victim: bool = False
    """Another model waits for its memory, so it takes no more requests."""
    failure: tuple[float, str] | None = None
    """Until when its load is refused, and why."""

    @property
    def idle_seconds_left(self) -> float:
        return self.keep_seconds - (0 if self.leases else time.monotonic() - self.used_at)

    @property
    def demand(self) -> Demand:
        model, status = self.model, status_of(self.loaded) if self.loaded else Status()
        # A loaded model's weights grow when it reads its vision tower.
        weight_bytes = status.weight_bytes or self.weight_bytes or model.weight_bytes
        return Demand(model.name, weight_bytes, model.kind == "chat", status.live_bytes)


def status_of(loaded: Loaded) -> Status:
    if isinstance(loaded, Service):
        return loaded.status()
    return Status(weight_bytes=loaded.info.weight_bytes)


def combine(statuses: Sequence[Status]) -> Status:
    figures: dict[str, Any] = {}
    for name in (each.name for each in fields(Status)):
        if values := [value for each in statuses if (value := getattr(each, name)) is not None]:
            figures[name] = max(values) if name in _SAME_FOR_ALL else sum(values)
    return replace(Status(**figures), healthy=all(each.healthy for each in statuses))


def lasting(status: Status) -> Status:
    """What still holds once the model is unloaded: its counts of tokens."""
    return Status(**{name: value for name, value in vars(status).items() if "tokens" in name})
