"""Token sequences in a form that is compact and quick to compare."""

from array import array
from collections.abc import Iterable
from typing import TypeAlias

import numpy as np

Tokens: TypeAlias = "array[int]"


class ModelInput:
    """The tokens that the model reads, and for each the key that the cache compares.

    A text token is its own key. Where one placeholder token stands for varying content, such as
    part of an image, its key is a negative number that identifies the content.
    """

    __slots__ = ("keys", "tokens")

    def __init__(self, tokens: Iterable[int], keys: Iterable[int] | None = None) -> None:
        self.tokens = as_tokens(tokens)
        self.keys = as_tokens(self.tokens if keys is None else keys)
        if len(self.keys) != len(self.tokens):
            raise ValueError(f"{len(self.tokens)} tokens cannot have {len(self.keys)} keys")

    @classmethod
    def copy_of(cls, source: "Iterable[int] | ModelInput") -> "ModelInput":
        return cls(source.tokens, source.keys) if isinstance(source, ModelInput) else cls(source)

    def __len__(self) -> int:
        return len(self.tokens)

    def append(self, token: int) -> None:
        self.tokens.append(token)
        self.keys.append(token)


def as_tokens(ids: Iterable[int]) -> Tokens:
    return array("i", ids)


def common_prefix(first: Tokens, second: Tokens) -> int:
    """How many leading items are equal."""
    length = min(len(first), len(second))
    if length == 0:
        return 0
    differs = np.frombuffer(first, np.intc, length) != np.frombuffer(second, np.intc, length)
    position = int(differs.argmax())
    return position if differs[position] else length


def starts_with(tokens: Tokens, prefix: Tokens) -> bool:
    return common_prefix(tokens, prefix) == len(prefix)
