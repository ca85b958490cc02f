"""Compares rendered texts without cutting through a marker or a word."""

import re
from collections.abc import Iterable
from itertools import takewhile

TAG = r"<[^<>\s\"]+(?: \w+)?>|\[/?[A-Z][A-Z_ ]+\]"
"""A pattern for markers such as <tool_call>, <|eot_id|> and [TOOL_CALLS]."""

_PIECE = re.compile(rf"{TAG}|\w+|.", re.DOTALL)


def pieces(text: str) -> list[str]:
    """Markers, words and single characters, which join to the text."""
    return _PIECE.findall(text)


def is_tag(piece: str) -> bool:
    return re.fullmatch(TAG, piece) is not None


def common_start(first: str, second: str) -> str:
    return "".join(_alike(pieces(first), pieces(second)))


def common_end(first: str, second: str) -> str:
    return "".join(reversed(_alike(reversed(pieces(first)), reversed(pieces(second)))))


def between(text: str, before: str, after: str) -> str:
    """The text from the first `before` to the next `after`. Empty if either is missing."""
    middle, found, _ = text.partition(before)[2].partition(after)
    return middle if found else ""


def _alike(first: Iterable[str], second: Iterable[str]) -> list[str]:
    pairs = zip(first, second, strict=False)
    return [piece for piece, _ in takewhile(lambda pair: pair[0] == pair[1], pairs)]
