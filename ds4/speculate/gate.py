"""The cost gate: sizes drafts for the least wait per token, down to none.

The wait is summed over the sequences. Counting total tokens instead would let one lucky sequence
slow all the others down.
"""

from bisect import bisect_left
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import median

Curve = Sequence[tuple[int, float]]
"""Seconds for a pass, by its rows. At least two points, ascending."""

_MARGIN = 1.03
"""Estimates are rough, so a draft must promise this speed-up to be tried."""
_MARGIN_PER_STALL = 0.3
"""A wrong draft that also stalls the device loses more, so it must promise more."""
_PLAIN_SAMPLES = 3
_SURE = 0.75
"""Until that many plain steps are timed under a load, only a lookup this likely is verified."""
_FORGIVENESS = 0.998
"""Each plain step shrinks the corrections, so that one slow round cannot end drafting for good."""


@dataclass(frozen=True, slots=True)
class Load:
    sequences: int
    context: int
    """Summed over the sequences."""

    @property
    def key(self) -> tuple[int, int]:
        return self.sequences, (self.context // 512).bit_length()


@dataclass(frozen=True, slots=True)
class Offer:
    gains: Sequence[float]
    """The chance that each token is accepted, descending."""
    seconds: Sequence[float] = ()
    """What drafting each token will add, if it has yet to be drafted."""


class CostGate:
    """Starts from a curve measured at load, and corrects it by the rounds that really run."""

    def __init__(self, curve: Curve) -> None:
        self._curve = curve
        self._plain: dict[tuple[int, int], deque[float]] = {}
        self._stall_seconds: deque[float] = deque([0.0], maxlen=7)
        self._excess: dict[tuple[int, int], float] = {}

    def size(self, offers: Sequence[Offer], load: Load) -> list[int]:
        """How many tokens to take of each offer."""
        sizes = [0] * len(offers)
        if (plain := self.plain_seconds(load)) is None:
            plain = self._seconds(load.sequences)
            offers = [offer if _is_sure(offer) else Offer(()) for offer in offers]
        if not any(offer.gains for offer in offers):
            return sizes
        ranked = sorted(
            (-saving, depth, index)
            for index, offer in enumerate(offers)
            for depth, saving in enumerate(_savings(offer.gains))
        )
        steps, drafting = float(load.sequences), 0.0
        stall = median(self._stall_seconds) / plain
        best_wait, best_rows = load.sequences / (_MARGIN + _MARGIN_PER_STALL * stall), 0
        for rows, (negated_saving, depth, index) in enumerate(ranked, 1):
            steps += negated_saving
            drafting += offers[index].seconds[depth] / plain if offers[index].seconds else 0
            excess = self._excess.get(_size_class(load, rows), 0.0)
            wait = steps * ((self._ratio(load, rows) + stall) * (1 + excess) + drafting)
            if wait < best_wait:
                best_wait, best_rows = wait, rows
        for _, _, index in ranked[:best_rows]:
            sizes[index] += 1
        return sizes

    def record(self, load: Load, rows: int, seconds: float, stall_seconds: float = 0.0) -> None:
        """A decode step with that many draft rows took this long.

        For a plain step, `stall_seconds` is the host time that ran beside the device. After a
        draft the next step depends on what was accepted, so the device would wait that long.
        """
        if rows == 0:
            self._stall_seconds.append(stall_seconds)
            self._plain.setdefault(load.key, deque(maxlen=7)).append(seconds)
            self._excess = {key: excess * _FORGIVENESS for key, excess in self._excess.items()}
        elif (plain := self.plain_seconds(load)) is not None:
            key = _size_class(load, rows)
            excess = self._excess.get(key, 0.0)
            seen = seconds / (plain * self._ratio(load, rows) + median(self._stall_seconds)) - 1
            self._excess[key] = excess + 0.25 * (min(seen, 2 * excess + 1) - excess)

    def plain_seconds(self, load: Load) -> float | None:
        """What a step without drafts takes under this load. None until a few have run."""
        samples = self._plain.get(load.key, ())
        return median(samples) if len(samples) >= _PLAIN_SAMPLES else None

    def _ratio(self, load: Load, rows: int) -> float:
        return self._seconds(load.sequences + rows) / self._seconds(load.sequences)

    def _seconds(self, rows: int) -> float:
        curve = self._curve
        after = min(max(bisect_left(curve, (rows, 0.0)), 1), len(curve) - 1)
        (few, short), (many, long) = curve[after - 1], curve[after]
        return short + (long - short) * (rows - few) / (many - few)


def _is_sure(offer: Offer) -> bool:
    return bool(offer.gains) and offer.gains[0] >= _SURE and not offer.seconds


def _size_class(load: Load, rows: int) -> tuple[int, int]:
    return load.sequences.bit_length(), rows.bit_length()


def _savings(gains: Sequence[float]) -> Iterator[float]:
    """By how much each draft token lowers its sequence's steps per token."""
    tokens = 1.0
    for gain in gains:
        yield 1 / tokens - 1 / (tokens + gain)
        tokens += gain
