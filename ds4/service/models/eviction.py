"""Which models fit in the budget together, and which must go for another."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

_MOST_CACHE_BYTES_NEEDED = 4 << 30
_ENCODER_SCRATCH_SHARE = 4


@dataclass(frozen=True)
class Demand:
    """What a model asks of the budget."""

    name: str
    weight_bytes: int
    has_cache: bool
    live_bytes: int = 0
    """What its running requests hold."""

    @property
    def fixed_bytes(self) -> int:
        scratch_bytes = 0 if self.has_cache else self.weight_bytes // _ENCODER_SCRATCH_SHARE
        return self.weight_bytes + scratch_bytes

    def cache_bytes(self, budget_bytes: int) -> int:
        """The least that makes it useful, including the quarter that is working space.

        A model that nearly fills the budget asks for half of the rest, so an encoder still fits.
        """
        alone_bytes = budget_bytes - self.weight_bytes
        least_bytes = min(self.weight_bytes // 2, alone_bytes // 2, _MOST_CACHE_BYTES_NEEDED)
        return max(least_bytes, self.live_bytes * 4 // 3)


def fit_together(demands: Collection[Demand], budget_bytes: int) -> bool:
    """Chat models get equal parts of what the weights leave. A model alone is always tried."""
    free_bytes = budget_bytes - sum(demand.fixed_bytes for demand in demands)
    caches = [demand.cache_bytes(budget_bytes) for demand in demands if demand.has_cache]
    return len(demands) <= 1 or max(caches, default=0) * len(caches) <= free_bytes


def choose_victims(
    staying: Sequence[Demand], candidates: Sequence[Demand], budget_bytes: int
) -> list[Demand]:
    """The first of `candidates` that must go for the rest to fit beside `staying`.

    One that comes early but need not go stays, such as a small encoder before a large chat model.
    """
    kept = list(staying)
    victims = []
    for candidate in reversed(candidates):
        if fit_together([*kept, candidate], budget_bytes):
            kept.append(candidate)
        else:
            victims.append(candidate)
    return victims[::-1]
