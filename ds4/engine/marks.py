"""Where along a prompt to keep marks."""

from collections.abc import Iterable

_SHORTEST_STRIDE = 512


def plan_marks(start: int, end: int, chosen: Iterable[int], most: int) -> set[int]:
    """The chosen positions still ahead, and a stride that takes up to half of `most` marks."""
    stride = _SHORTEST_STRIDE
    while end // stride > most // 2:
        stride *= 2
    return {at for at in (*chosen, *range(stride, end, stride)) if start < at <= end}


def stops_within(marks: Iterable[int], start: int, count: int) -> list[int]:
    return sorted(at - start for at in marks if start < at <= start + count)
