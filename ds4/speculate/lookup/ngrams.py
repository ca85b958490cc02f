"""llama.cpp's n-gram drafters, which look the latest tokens up in the request's own text."""

from collections import Counter
from collections.abc import Callable
from functools import partial

import numpy as np
from numpy.typing import NDArray

from ds4.settings import Ngram
from ds4.speculate.draft import Draft
from ds4.speculate.drafter import Context, Propose
from ds4.speculate.lookup.index import Text

Choose = Callable[[Text, Ngram], tuple[int, int] | None]
"""Gives the position to copy from, and how many tokens before it match the text's last."""

_MOST_OCCURRENCES = 256
"""Only this many of the latest occurrences count, which bounds the work on repetitive text."""


class Lookup:
    weight_bytes = 0
    sequence_bytes = 0

    def __init__(self, name: str, choose: Choose, sizes: Ngram) -> None:
        self.name = name
        self.depth = sizes.size_m
        self._choose = choose
        self._sizes = sizes

    def passes(self, depth: int) -> int:
        return 0

    def begin(self) -> Propose:
        return partial(_propose, self._choose, self._sizes)


def latest(text: Text, sizes: Ngram) -> tuple[int, int] | None:
    """What followed the key last time, once it has occurred `min_hits` times."""
    starts = _occurrences(text, sizes.size_n)
    return (int(starts[-1]), sizes.size_n) if starts.size >= sizes.min_hits else None


def repeated_value(text: Text, sizes: Ngram) -> tuple[int, int] | None:
    """What followed the key last time, once those same tokens have done so `min_hits` times."""
    values = _values(text, sizes)
    hits = sum(value == values[-1][1] for _, value in values)
    return (values[-1][0], sizes.size_n) if hits >= sizes.min_hits else None


def dominant_value(text: Text, sizes: Ngram) -> tuple[int, int] | None:
    """Of the key's four latest values, one that is at least twice as frequent as the rest."""
    values = _values(text, sizes)
    counts = Counter(value for _, value in values)
    tracked = list(dict.fromkeys(value for _, value in reversed(values)))[:4]
    best = max(tracked, key=counts.__getitem__, default=b"")
    others = sum(counts[value] for value in tracked) - counts[best]
    if counts[best] < max(sizes.min_hits, 2 * others):
        return None
    return next(start for start, value in reversed(values) if value == best), sizes.size_n


def _propose(choose: Choose, sizes: Ngram, context: Context, depth: int) -> Draft | None:
    text = np.frombuffer(context.tokens, np.intc)
    found = choose(text, sizes)
    if found is None:
        return None
    start, support = found
    return Draft(_following(text, start, depth).tolist(), support=support)


def _following(text: Text, start: int, count: int) -> Text:
    # A source that runs into the end of the text is a cycle, and the guess is that it goes on.
    return np.resize(text[start : start + count], count)


def _values(text: Text, sizes: Ngram) -> list[tuple[int, bytes]]:
    starts = _occurrences(text, sizes.size_n).tolist()
    return [(start, _following(text, start, sizes.size_m).tobytes()) for start in starts]


def _occurrences(text: Text, size: int) -> NDArray[np.intp]:
    """The positions just past each earlier occurrence of the last `size` tokens."""
    starts = np.flatnonzero(text[:-1] == text[-1]) + 1
    for back in range(2, size + 1):
        if not starts.size:
            break
        starts = _narrow(text, starts, back)
    return starts[-_MOST_OCCURRENCES:]


def _narrow(text: Text, starts: NDArray[np.intp], back: int) -> NDArray[np.intp]:
    starts = starts[starts >= back]
    return starts[text[starts - back] == text[-back]] if starts.size else starts
