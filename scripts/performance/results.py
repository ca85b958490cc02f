"""The median ratio of paired measurements, its target, and the table of them."""

import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

from ds4.bench.figures import show
from ds4.bench.report import Unit

T = TypeVar("T")

HEADER = (
    "| Measure | ds4 | Against | Ratio | Range | Target | Result |\n"
    "| --- | ---: | ---: | ---: | ---: | ---: | --- |"
)


@dataclass(frozen=True)
class Result:
    measure: str
    unit: Unit
    ours: Sequence[float]
    theirs: Sequence[float]
    """One value for each of ours, measured just before or after it."""
    at_least: float | None = None
    at_most: float | None = None

    @property
    def ratios(self) -> list[float]:
        """One for each pair. A time's ratio says how many times sooner."""
        pairs = zip(self.ours, self.theirs, strict=True)
        return [theirs / ours if self.unit == "s" else ours / theirs for ours, theirs in pairs]

    @property
    def ratio(self) -> float:
        """A machine's speed drifts less within a pair than between the two sides' medians."""
        return statistics.median(self.ratios)

    @property
    def missed(self) -> bool:
        too_low = self.at_least is not None and self.ratio < self.at_least
        return too_low or (self.at_most is not None and self.ratio > self.at_most)

    def row(self) -> str:
        ratios = self.ratios
        bounds = (("≥", self.at_least), ("≤", self.at_most))
        target = " ".join(f"{sign} {bound:g}" for sign, bound in bounds if bound is not None)
        cells = (
            self.measure,
            show(statistics.median(self.ours), self.unit),
            show(statistics.median(self.theirs), self.unit),
            # A miss gets a third digit, so that it cannot round to its target.
            f"{self.ratio:.{3 if self.missed else 2}f}",
            f"{min(ratios):.2f} to {max(ratios):.2f} in {len(ratios)}" if ratios[1:] else "one run",
            target,
            "miss" if self.missed else "pass" if target else "",
        )
        return f"| {' | '.join(cells)} |"


def interleaved(repeats: int, *trials: Callable[[], T]) -> list[list[T]]:
    """Each trial's outcomes. The order turns round each time, so that drift favors none."""
    outcomes: list[list[T]] = [[] for _ in trials]
    order = list(zip(trials, outcomes, strict=True))
    for _ in range(repeats):
        for trial, own in order:
            own.append(trial())
        order.reverse()
    return outcomes
