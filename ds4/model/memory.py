"""The process's one memory budget, which models draw on and give back."""

import logging
import math
import threading
import time
from dataclasses import dataclass

from ds4.errors import ModelError
from ds4.model import device
from ds4.settings import Settings

log = logging.getLogger(__name__)

MB = 1 << 20
_CLAIM_WAIT_SECONDS = 0.02


@dataclass(kw_only=True)
class Allowance:
    """One model's part of the budget."""

    most_bytes: int
    """What it may take while no other model is loaded."""
    weight_bytes: int
    fixed: bool
    """Whether `most_bytes` was set for this model alone, so that others do not lower it."""
    wired: bool
    claimed_bytes: int = 0
    """What its running sequences need, with their working space. It may pass the model's part."""
    refused_at: float = math.inf
    """When `claim` first refused the sequence that is now waiting."""

    @property
    def total_bytes(self) -> int:
        """What it may take now: its weights, and an equal part of what the models leave free.

        What another model has claimed beyond its own part is taken off.
        """
        if self.fixed:
            return self.most_bytes
        free_bytes, others = self._shared()
        part = free_bytes // (1 + len(others))
        lent = sum(max(0, other.claimed_bytes - part) for other in others)
        return self.weight_bytes + max(0, part - lent)

    def claim(self, cache_bytes: int, is_new: bool) -> bool:
        """Whether the running sequences may hold that much, with one that `is_new` or has grown.

        The models' claims fit the budget together, unless only one has any. New sequences go in
        the order in which they were first refused, so that a long one is not passed for ever.
        """
        size = cache_bytes * 4 // 3
        with _lock:
            free_bytes, others = self._shared()
            held = sum(other.claimed_bytes for other in others)
            fits = not held or size <= max(free_bytes - held, self.total_bytes - self.weight_bytes)
            is_next = not is_new or all(other.refused_at >= self.refused_at for other in others)
            if self.fixed or (fits and is_next):
                self.claimed_bytes = size
                self.refused_at = math.inf if is_new else self.refused_at
                return True
            if is_new:
                self.refused_at = min(self.refused_at, time.monotonic())
        if not self.claimed_bytes:
            time.sleep(_CLAIM_WAIT_SECONDS)  # With nothing to run, its engine would spin.
        return False

    def lower_claim(self, cache_bytes: int, is_waiting: bool) -> None:
        """The running sequences now hold only that much. `is_waiting` keeps its place in line."""
        self.claimed_bytes = cache_bytes * 4 // 3
        self.refused_at = self.refused_at if is_waiting else math.inf

    def _shared(self) -> tuple[int, list["Allowance"]]:
        """The bytes that all weights leave, and the other models that share them."""
        others = [other for other in _allowances.copy().values() if other is not self]
        taken = sum(other.most_bytes if other.fixed else other.weight_bytes for other in others)
        free_bytes = max(0, self.most_bytes - self.weight_bytes - taken)
        return free_bytes, [other for other in others if not other.fixed]


_allowances: dict[threading.Thread, Allowance] = {}
"""By the thread that runs the model."""
_lock = threading.Lock()


def memory_budget(settings: Settings) -> int:
    """The most bytes that a model with these settings may take."""
    return settings.memory_mb * MB if settings.memory_mb else device.usable_memory()


def check_fit(name: str, weight_bytes: int, budget_bytes: int | None) -> None:
    if budget_bytes is not None and weight_bytes >= budget_bytes:
        raise ModelError(
            f"{name} has {weight_bytes / MB:.0f} MB of weights, and the memory "
            f"budget is {budget_bytes / MB:.0f} MB; raise --memory-mb or use a smaller model"
        )


def draw(most_bytes: int, weight_bytes: int, settings: Settings, shared: bool = False) -> Allowance:
    """Enters the calling thread's model. It is never refused for what other models hold.

    With `shared`, a budget that the settings give covers the process's other models too.
    """
    allowance = Allowance(
        most_bytes=most_bytes,
        weight_bytes=weight_bytes,
        fixed=settings.memory_mb is not None and not shared,
        wired=settings.wire_memory,
    )
    with _lock:
        _allowances[threading.current_thread()] = allowance
        _limit_mlx()
    if not (allowance.fixed or allowance._shared()[0]):
        log.warning("The loaded models leave no memory for this one's caches; close one of them")
    return allowance


def add_weights(allowance: Allowance, weight_bytes: int) -> None:
    """The model is about to read a part that it had left in its files."""
    with _lock:
        allowance.weight_bytes += weight_bytes
        _limit_mlx()


def wire() -> None:
    """Call it when a model has loaded, and all that MLX holds is there to stay."""
    with _lock:
        device.wire_allocated(any(allowance.wired for allowance in _allowances.values()))


def give_back() -> None:
    """Ends the calling thread's allowance, if it has one. Free the model first."""
    with _lock:
        _allowances.pop(threading.current_thread(), None)
        if _allowances:
            _limit_mlx()
    wire()


def _limit_mlx() -> None:
    total = sum(allowance.total_bytes for allowance in _allowances.values())
    weights = sum(allowance.weight_bytes for allowance in _allowances.values())
    device.limit_memory(total, pool_bytes=max(0, total - weights) // 8)
