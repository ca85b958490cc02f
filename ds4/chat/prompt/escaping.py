"""Keeps a control token's spelling from becoming that token on its way through a template.

Escaped text can hold literals: token ids between two Unicode noncharacters. The text on each
side of a literal is tokenized apart, so an empty one inside a spelling breaks it, both for the
tokenizer and for the template's own string tests.
"""

import re
from collections.abc import Iterable, Mapping, Sequence
from itertools import groupby
from typing import Any

from ds4.chat.tokenizer import Tokenizer, whole_characters

_LITERAL = re.compile("\ufdd0([0-9,]*)\ufdd1")
_BRACKET = re.compile("[\ufdd0\ufdd1]")
_FIRST_LETTER = re.compile(r"[^\W_]")
_LOOKAHEAD = 32
"""Characters past a point that can still change the tokens before it."""


class Escaper:
    def __init__(self, tokenizer: Tokenizer, spellings: Iterable[str]) -> None:
        self._tokenizer = tokenizer
        self.spellings = frozenset(spelling for spelling in spellings if len(spelling) > 1)
        self._any_spelling = _any_of(self.spellings)
        self.controls = {
            text: tokenizer.added[text] for text in self.spellings if text in tokenizer.added
        }
        """The spellings that are tokens, with their ids."""
        self.any_control = _any_of(self.controls)
        self._control_ids = frozenset(self.controls.values())
        self._brackets = {each: _literal(tokenizer.encode_more(each)) for each in "\ufdd0\ufdd1"}

    def escape(self, text: str) -> str:
        text = _BRACKET.sub(lambda match: self._brackets[match[0]], whole_characters(text))
        broken = 1
        while broken:  # One spelling can hide another.
            text, broken = self._any_spelling.subn(_break, text)
        return text

    def escape_all(self, value: Any) -> Any:
        """Escapes each string and key of a JSON value."""
        if isinstance(value, str):
            return self.escape(value)
        if isinstance(value, Mapping):
            return {self.escape_all(key): self.escape_all(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.escape_all(item) for item in value]
        return value

    def spell(self, tokens: Sequence[int]) -> str:
        """Escaped text that encodes to exactly these tokens."""
        return "".join(
            self._tokenizer.decode(run) if control else _literal(run)
            for control, run in groupby(tokens, self._control_ids.__contains__)
        )

    def unescape(self, text: str) -> str:
        return _LITERAL.sub(lambda match: self._tokenizer.decode(_ids(match[1])), text)

    def decode(self, tokens: Sequence[int]) -> str:
        return self._tokenizer.decode(tokens)

    def encode(self, text: str, *, first: bool = True) -> list[int]:
        """`first` is false for text that follows other text."""
        tokens: list[int] = []
        for index, part in enumerate(_LITERAL.split(text)):
            if index % 2:
                tokens += _ids(part)
            elif index == 0 and first:
                tokens += self._tokenizer.encode(part)
            elif part:
                tokens += self._tokenizer.encode_more(part)
        return tokens

    def shared(self, tokens: list[int], text: str, other: str) -> int:
        """How many of `tokens`, which encode `text`, also begin the encoding of `other`.

        Only the stretch from the last control token before the texts part is tokenized.
        """
        end = _common_length(text, other)
        start, count = self._last_control(tokens, text, end)
        for token in self.encode(other[start : end + _LOOKAHEAD]):
            if count == len(tokens) or tokens[count] != token:
                break
            count += 1
        return count

    def _last_control(self, tokens: list[int], text: str, end: int) -> tuple[int, int]:
        """Where the last control token before `end` is, in the text and among the tokens."""
        reach = 256
        while not (found := list(self.any_control.finditer(text, max(end - reach, 0), end))):
            if reach >= end:
                return 0, 0
            reach *= 8
        last, index = found[-1], -1
        try:
            for _ in range(text.count(last[0], 0, last.end())):
                index = tokens.index(self.controls[last[0]], index + 1)
        except ValueError:  # The spelling is also part of a longer token.
            return 0, 0
        return last.start(), index


def _literal(tokens: Iterable[int]) -> str:
    return f"\ufdd0{','.join(map(str, tokens))}\ufdd1"


def _ids(literal: str) -> list[int]:
    return [int(id) for id in literal.split(",") if id]


def _break(match: re.Match[str]) -> str:
    # Tokenizers tend to cut before the first letter anyway.
    letter = _FIRST_LETTER.search(match[0], 1)
    cut = letter.start() if letter else 1
    return match[0][:cut] + _literal(()) + match[0][cut:]


def _common_length(text: str, other: str) -> int:
    low, high = 0, min(len(text), len(other))
    while low < high:
        middle = (low + high + 1) // 2
        if text.startswith(other[low:middle], low):
            low = middle
        else:
            high = middle - 1
    return low


def _any_of(words: Iterable[str]) -> re.Pattern[str]:
    """Matches the longest word. Shaped as a trie, because some models have thousands."""

    def branch(tails: list[str]) -> str:
        options = [
            re.escape(head) + branch([tail[1:] for tail in group]) if head else ""
            for head, group in groupby(tails, lambda tail: tail[:1])
        ]
        return options[0] if len(options) == 1 else f"(?:{'|'.join(options)})"

    ordered = sorted(words, reverse=True)
    return re.compile(branch(ordered) if ordered else "(?!)")
