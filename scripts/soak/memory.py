"""What counts as flat memory, and as memory within the budget."""

from collections.abc import Sequence
from statistics import median

from scripts.soak.server import MB, MEMORY_MB, SoakError

OVERHEAD_MB = 800
"""What the process may hold beyond --memory-mb: its libraries, and the work before the model."""
ALLOWED_GROWTH_BYTES = 8 * MB
LEAST_SAMPLES = 9


def growth(samples: Sequence[int]) -> float | None:
    """The first third is warm-up. This is the last third's median less the middle third's."""
    if len(samples) < LEAST_SAMPLES:
        return None
    third = len(samples) // 3
    return median(samples[-third:]) - median(samples[-2 * third : -third])


def judge_growth(samples: Sequence[int]) -> str:
    """Returns the finding. Raises SoakError if memory grew."""
    grown = growth(samples)
    if grown is None:
        return f"growth of memory NOT judged: that takes {LEAST_SAMPLES} rounds after the restart"
    finding = f"memory changed by {grown / MB:+.1f} MB after warm-up"
    if grown > ALLOWED_GROWTH_BYTES:
        raise SoakError(f"{finding}, and {ALLOWED_GROWTH_BYTES // MB} MB are allowed")
    return f"{finding}, within the {ALLOWED_GROWTH_BYTES // MB} MB allowed"


def judge_peak(peak_bytes: int) -> str:
    """Returns the finding. Raises SoakError past the budget and the overhead."""
    finding = f"resident memory peaked at {peak_bytes / MB:.0f} MB"
    allowed = f"the budget of {MEMORY_MB} MB and the overhead of {OVERHEAD_MB} MB"
    if peak_bytes > (MEMORY_MB + OVERHEAD_MB) * MB:
        raise SoakError(f"{finding}, which is more than {allowed}")
    return f"{finding}, within {allowed}"
