"""What counts as flat memory."""

from collections.abc import Sequence
from statistics import median

from ds4.model.memory import MB

ALLOWED_GROWTH = 8 * MB
LEAST_SAMPLES = 9


def growth(samples: Sequence[int]) -> float | None:
    """The first third is warm-up. This is the last third's median less the middle third's."""
    if len(samples) < LEAST_SAMPLES:
        return None
    third = len(samples) // 3
    return median(samples[-third:]) - median(samples[-2 * third : -third])
