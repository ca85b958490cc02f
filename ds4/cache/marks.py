"""Where along a prompt to keep marks, the saved states of windows and recurrent layers."""

from collections.abc import Iterable
from dataclasses import dataclass

_SHORTEST_STRIDE = 512


@dataclass(eq=False)
class MarkPlan:
    wanted: set[int]
    """The positions at which to take a mark when the model gets there."""
    favoured: set[int]
    """The marks that are dropped last."""
    most: int


def mark_positions(start: int, end: int, chosen: Iterable[int], most: int) -> set[int]:
    """The chosen positions after `start`, and a regular stride that adds up to `most` / 2."""
    stride = _SHORTEST_STRIDE
    while end // stride > most // 2:
        stride *= 2
    return {at for at in (*chosen, *range(stride, end, stride)) if start < at <= end}
