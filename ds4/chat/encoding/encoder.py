"""Tokenizes only those pieces of a text that it has not seen lately."""

import hashlib
import threading
from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass

from cachetools import LRUCache, cached

from ds4.cancellation import check_cancelled
from ds4.chat.encoding.cuts import Cuts
from ds4.chat.encoding.limits import Limits
from ds4.chat.encoding.literals import LITERAL, literal_ids
from ds4.chat.tokenizer import Tokenizer
from ds4.tokens import Tokens, as_tokens, common_prefix

CACHE_BYTES = 16 << 20
_ENTRY_BYTES = 600
"""What an entry costs beside its tokens: the key, the array's header and the cache's tables."""

# A piece's lead says what comes before it. These three stand beside the leads of `Cuts`.
_AT_START, _AFTER_LITERAL, _IN_LITERAL = "", "\ufdd1", "\ufdd0"


@dataclass(frozen=True)
class Encoding:
    text: str
    tokens: Tokens
    starts: list[tuple[int, int, str]]
    """For each piece of text: its offset in the text, its offset in the tokens, and its lead."""


class Encoder:
    """Gives exactly the tokens of a whole encoding. Safe to use from several threads."""

    def __init__(self, tokenizer: Tokenizer, cuts: Cuts, cache_bytes: int = CACHE_BYTES) -> None:
        self._tokenizer, self._cuts = tokenizer, cuts
        self._cache = LRUCache[bytes, "Tokens"](cache_bytes, _size_in_bytes)
        self._tokens_of = cached(self._cache, _digest, threading.Lock())(self._tokenize)

    def encode(
        self, text: str, field: str, context: int | None, *, literals: bool = True
    ) -> Encoding:
        """Control tokens are parsed, and none is added. Raises a RequestError past the `Limits`.

        With `literals` off, a literal's brackets are ordinary characters.
        """
        limits = Limits(self._tokenizer, text, context, field)
        limits.check_characters(len(text))
        tokens, starts = as_tokens(()), [(0, 0, _AT_START)]
        for start, end, lead in self._pieces(text, 0, _AT_START, literals=literals):
            check_cancelled()
            limits.check_piece(start, end, len(tokens))
            if start and lead != _IN_LITERAL:
                starts.append((start, len(tokens), lead))
            tokens += self._tokens_of(lead, text[start:end])
        return Encoding(text, tokens, starts)

    def shared(self, encoding: Encoding, other: str) -> int:
        """How many of an encoding's tokens also begin the encoding of `other`.

        Only the piece in which the two texts part is tokenized.
        """
        parting = common_length(encoding.text, other)
        first = max(bisect_left(encoding.starts, (parting,)) - 1, 0)
        offset, count, first_lead = encoding.starts[first]
        for start, end, lead in self._pieces(other, offset, first_lead, literals=True):
            check_cancelled()
            tokens = self._tokens_of(lead, other[start:end])
            same = common_prefix(encoding.tokens[count : count + len(tokens)], tokens)
            count += same
            if same < len(tokens):
                break
        return count

    def _pieces(
        self, text: str, start: int, lead: str, *, literals: bool
    ) -> Iterator[tuple[int, int, str]]:
        for found in LITERAL.finditer(text, start) if literals else ():
            yield from self._cuts.pieces(text, start, found.start(), lead)
            if found[1]:
                yield *found.span(1), _IN_LITERAL
            start, lead = found.end(), _AFTER_LITERAL
        yield from self._cuts.pieces(text, start, len(text), lead)

    def _tokenize(self, lead: str, piece: str) -> Tokens:
        if lead == _AT_START:
            return as_tokens(self._tokenizer.encode(piece))
        if lead == _AFTER_LITERAL:
            return as_tokens(self._tokenizer.encode_more(piece))
        if lead == _IN_LITERAL:
            return as_tokens(literal_ids(piece))
        return as_tokens(self._cuts.encode_after(lead, piece))


def common_length(text: str, other: str) -> int:
    """How many characters two texts begin with alike."""
    low, high = 0, min(len(text), len(other))
    while low < high:
        middle = (low + high + 1) // 2
        if text.startswith(other[low:middle], low):
            low = middle
        else:
            high = middle - 1
    return low


def _digest(lead: str, piece: str) -> bytes:
    """A digest is smaller than the piece, and keeps users' text out of the cache's keys."""
    return hashlib.sha256(f"{lead}\0{piece}".encode(errors="surrogatepass")).digest()


def _size_in_bytes(tokens: Tokens) -> int:
    return _ENTRY_BYTES + tokens.itemsize * len(tokens)
