"""Token sequences in a form that is compact and quick to compare."""

from array import array
from collections.abc import Iterable
from typing import TypeAlias

import numpy as np

Tokens: TypeAlias = "array[int]"


def as_tokens(ids: Iterable[int]) -> Tokens:
    return array("i", ids)


def common_prefix(first: Tokens, second: Tokens) -> int:
    length = min(len(first), len(second))
    if length == 0:
        return 0
    differs = np.frombuffer(first, np.intc, length) != np.frombuffer(second, np.intc, length)
    position = int(differs.argmax())
    return position if differs[position] else length


def starts_with(tokens: Tokens, prefix: Tokens) -> bool:
    return common_prefix(tokens, prefix) == len(prefix)
