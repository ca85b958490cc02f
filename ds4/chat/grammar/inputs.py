"""Holds a custom tool's input to the grammar that came with the tool.

That grammar describes the text that the client gets, but the model writes the text inside a call:
escaped in a JSON string, or as it is before an end marker. So the call's grammar has a slot in the
input's place, and while the slot is open a second matcher follows the unescaped text.
"""

import json
import re
from abc import ABC, abstractmethod
from dataclasses import dataclass

from llguidance import LLMatcher

from ds4.chat.grammar.masks import Mask, Vocabulary, checked
from ds4.errors import EngineError

_ESCAPED = re.compile(rb'((?:[^"\\\x00-\x1f]|\\["\\nrt])*)(\\?)')
_NOT_PLAIN = re.compile(rb'["\\\x00-\x1f]')


@dataclass(frozen=True)
class Addition:
    """What one token adds to the input."""

    tokens: list[int]
    """The added text, as tokens for the input's matcher."""
    pending: bytes = b""
    """The start of an escape or of the end marker, which the next token may go on with."""


class Spelling(ABC):
    """How a call's format writes a string."""

    @abstractmethod
    def allowed(self, matcher: LLMatcher, pending: bytes) -> Mask:
        """The tokens that stay inside the string, and add text that `matcher` accepts."""

    @abstractmethod
    def addition(self, pending: bytes, token: int) -> Addition | None:
        """None if the token cannot stand inside the string."""

    def may_end(self, pending: bytes) -> bool:
        return True


class JsonSpelling(Spelling):
    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        odd = {id: data for id, data in vocabulary.text_tokens() if _NOT_PLAIN.search(data)}
        self._plain = vocabulary.text_mask & ~vocabulary.mask_of(odd)
        # Thousands of words begin with n, r or t, and trying each at every escape would be slow.
        # So after a backslash these letters must come alone.
        letters = {id: data for id, data in vocabulary.text_tokens() if data in (b"n", b"r", b"t")}
        escaped = {id: b"\\" + data for id, data in (odd | letters).items()}
        self._additions = {b"": self._unescape(odd), b"\\": self._unescape(escaped)}
        self._escapes = [vocabulary.trie.greedy_tokenize(text) for text in '"\\\n\r\t']

    def allowed(self, matcher: LLMatcher, pending: bytes) -> Mask:
        def fits(addition: Addition) -> bool:
            """A token that ends in a backslash fits only if some escape can follow."""
            endings = self._escapes if addition.pending else [[]]
            return any(_fits(matcher, addition.tokens + ending) for ending in endings)

        mask = self._vocabulary.mask_of(
            id for id, addition in self._additions[pending].items() if fits(addition)
        )
        return mask if pending else mask | (self._plain & self._vocabulary.allowed_by(matcher))

    def addition(self, pending: bytes, token: int) -> Addition | None:
        plain = not pending and self._vocabulary.holds(self._plain, token)
        return Addition([token]) if plain else self._additions[pending].get(token)

    def may_end(self, pending: bytes) -> bool:
        return not pending

    def _unescape(self, tokens: dict[int, bytes]) -> dict[int, Addition]:
        additions = {}
        for id, data in tokens.items():
            if data.isascii() and (match := _ESCAPED.fullmatch(data)):
                text = json.loads(b'"%s"' % match[1])
                additions[id] = Addition(self._vocabulary.trie.greedy_tokenize(text), match[2])
        return additions


class RawSpelling(Spelling):
    """The text stands as it is, so it must never spell the marker that ends it."""

    def __init__(self, vocabulary: Vocabulary, end: str) -> None:
        self._vocabulary, marker = vocabulary, end.strip().encode()
        closers = {id: data for id, data in vocabulary.text_tokens() if marker[-1:] in data}
        self._masks = {
            start: vocabulary.text_mask
            & ~vocabulary.mask_of(id for id, data in closers.items() if marker in start + data)
            for start in (marker[:length] for length in reversed(range(len(marker))))
        }

    def allowed(self, matcher: LLMatcher, pending: bytes) -> Mask:
        return self._masks[pending] & self._vocabulary.allowed_by(matcher)

    def addition(self, pending: bytes, token: int) -> Addition | None:
        if not self._vocabulary.holds(self._masks[pending], token):
            return None
        written = pending + self._vocabulary.token_bytes(token)
        return Addition([token], next(start for start in self._masks if written.endswith(start)))


@dataclass(frozen=True)
class InputRule:
    slot: int
    """The id that stands for this input in the call's grammar."""
    matcher: LLMatcher
    spelling: Spelling


class OpenInput:
    """Follows one input, from its slot until the call's grammar takes over again."""

    def __init__(self, rule: InputRule, call: LLMatcher, vocabulary: Vocabulary) -> None:
        """`call` has consumed the slot."""
        self._spelling, self._call, self._vocabulary = rule.spelling, call, vocabulary
        self._input: LLMatcher | None = rule.matcher.deep_copy()
        self._pending = b""
        # A token can be both more input and the start of the end marker. Both readings are kept
        # until later tokens leave only one.
        self._endings: list[LLMatcher] = []

    def allowed(self) -> Mask:
        mask = self._vocabulary.mask_of(())
        if self._input is not None:
            mask |= self._spelling.allowed(self._input, self._pending)
        for ending in self._possible_endings():
            mask |= self._vocabulary.allowed_by(ending)
        if not mask.any():
            raise EngineError("the tool's grammar asks for text that cannot be written in a call")
        return mask

    def consume(self, token: int) -> LLMatcher | None:
        """Returns the call's matcher once the input is over."""
        endings = [e.deep_copy() for e in self._possible_endings() if e.validate_tokens([token])]
        for ending in endings:
            ending.consume_token(token)
        self._endings = endings
        addition = self._spelling.addition(self._pending, token)
        if self._input is not None and addition and _fits(self._input, addition.tokens):
            self._input.consume_tokens(addition.tokens)
            self._pending = addition.pending
            return None
        self._input = None
        return checked(endings[0]) if len(endings) == 1 else None

    def _possible_endings(self) -> list[LLMatcher]:
        whole = self._input is not None and self._input.is_accepting()
        may_end = whole and self._spelling.may_end(self._pending)
        return [*self._endings, self._call] if may_end else self._endings


def _fits(matcher: LLMatcher, tokens: list[int]) -> bool:
    return not tokens or matcher.validate_tokens(tokens) == len(tokens)
