"""What a self-check found. Plain data, so that any layer may show it."""

from dataclasses import dataclass, field
from typing import Literal

Outcome = Literal["kept", "slower", "wrong", "failed", "crashed"]


@dataclass(frozen=True)
class Verdict:
    kernel: str
    shape: str
    outcome: Outcome
    """Only a kept kernel runs. "failed" is an error, such as a refusal to compile."""
    ratio: float | None = None
    """The reference op's time over the kernel's: above 1 is faster. None if never timed."""
    detail: str = ""
    dropped: dict[str, Outcome] = field(default_factory=dict)
    """For the whole decode step: the kernels that its check turned off, and why."""
