"""The model's vocabulary as llguidance sees it, and sets of its tokens as bit masks."""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper
from numpy.typing import NDArray

from ds4.errors import EngineError

Mask = NDArray[np.int32]
"""One bit for each token, 32 to a word, lowest bit first."""

_SLOTS = 64
_SPECIAL = b"\xff"
"""llguidance's prefix for a token that no text can match."""


def token_mask(tokens: Iterable[int], size: int, *, inverted: bool = False) -> Mask:
    """The mask of `tokens`, or if `inverted` of all other ids below `size`."""
    bits = np.zeros(-(-size // 32) * 32, np.uint8)
    bits[:size] = inverted
    bits[list(tokens)] = not inverted
    return np.packbits(bits, bitorder="little").view(np.int32)


def checked(matcher: LLMatcher) -> LLMatcher:
    if matcher.is_error():
        cause = matcher.get_error().partition("\n")[0]
        raise EngineError(f"the reply cannot be held to its schema: {cause}")
    return matcher


class Vocabulary:
    def __init__(
        self,
        token_bytes: Callable[[int], bytes],
        size: int,
        encode: Callable[[str], list[int]],
        stops: Sequence[int],
        controls: Collection[int],
    ) -> None:
        """No text of a grammar matches one of the `stops` or the `controls`."""
        self.token_bytes, self.encode, self._size = token_bytes, encode, size
        self._special = {*stops, *controls}
        self._words = -(-size // 32)
        self.slots = range(self._words * 32, self._words * 32 + _SLOTS)
        """Ids past the end of every mask, which stand for custom tools' inputs in a grammar."""
        tokens = [
            self._text_of(id) or _SPECIAL + (token_bytes(id) or b"<[%d]>" % id)
            for id in range(self.slots.stop)
        ]
        source = TokenizerWrapper(_TrieSource(tokens, stops[0], encode))
        self.trie = LLTokenizer(source, eos_token=list(stops), slices=LLTokenizer.json_slices())
        tokens.clear()  # The trie has its own copy, but would keep this one alive.

    def text_tokens(self) -> Iterator[tuple[int, bytes]]:
        return ((id, data) for id in range(self._size) if (data := self._text_of(id)))

    def _text_of(self, id: int) -> bytes:
        return self.token_bytes(id) if id < self._size and id not in self._special else b""

    @cached_property
    def text_mask(self) -> Mask:
        return self.mask_of(id for id, _ in self.text_tokens())

    def mask_of(self, tokens: Iterable[int]) -> Mask:
        return token_mask(tokens, self._size)

    def allowed_by(self, matcher: LLMatcher) -> Mask:
        mask = np.frombuffer(matcher.compute_bitmask(), np.int32, self._words)
        checked(matcher)
        return mask

    @staticmethod
    def holds(mask: Mask, token: int) -> bool:
        return bool(int(mask[token // 32]) >> token % 32 & 1)


@dataclass
class _TrieSource:
    """A tokenizer in the shape that llguidance reads."""

    tokens: list[bytes]
    eos_token_id: int
    encode: Callable[[str], list[int]]
    bos_token_id: None = None

    def __call__(self, text: bytes) -> list[int]:
        return self.encode(text.decode())
