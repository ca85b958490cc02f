"""Refusing a model that cannot fit, before its weights are fetched or read."""

from ds4.errors import ModelError
from ds4.model import device
from ds4.settings import Settings

MB = 1 << 20


def memory_budget(settings: Settings) -> int:
    return settings.memory_mb * MB if settings.memory_mb else device.usable_memory()


def check_fit(name: str, weight_bytes: int, budget: int | None) -> None:
    if budget is not None and weight_bytes >= budget:
        raise ModelError(
            f"{name} has {weight_bytes / MB:.0f} MB of weights, and the memory "
            f"budget is {budget / MB:.0f} MB; raise --memory-mb or use a smaller model"
        )
