"""Token ids inside a text, written between two Unicode noncharacters.

The text on each side of a literal is tokenized apart, so an empty literal keeps its neighbours
from joining into one token.
"""

import re
from collections.abc import Iterable

BRACKETS = "\ufdd0\ufdd1"
LITERAL = re.compile("\ufdd0([-0-9,*]*)\ufdd1")
REPEATED = re.compile("\ufdd0-?[0-9]+[*][0-9]+\ufdd1")


def literal(tokens: Iterable[int]) -> str:
    return f"\ufdd0{','.join(map(str, tokens))}\ufdd1"


def repeated(id: int, count: int) -> str:
    """A literal that holds one id many times, as an image's placeholders do."""
    return f"\ufdd0{id}*{count}\ufdd1"


def literal_ids(inside: str) -> list[int]:
    """Takes what stands between a literal's brackets."""
    ids, _, count = inside.partition("*")
    return [int(id) for id in ids.split(",") if id] * int(count or 1)
