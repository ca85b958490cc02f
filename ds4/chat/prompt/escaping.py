"""Keeps a control token's spelling from becoming that token on its way through a template.

An empty literal is put inside each spelling. That breaks it both for the tokenizer and for the
template's own string tests. Text that may hold literals is called escaped text.
"""

import re
from collections.abc import Iterable, Mapping, Sequence
from itertools import groupby
from typing import Any

from ds4.cancellation import check_cancelled
from ds4.chat.encoding.literals import BRACKETS, LITERAL, literal, literal_ids
from ds4.chat.tokenizer import Tokenizer, whole_characters

_BRACKET = re.compile(f"[{BRACKETS}]")
_FIRST_LETTER = re.compile(r"[^\W_]")
_HEADER_TOKENS = 4
_FROM_REPR = {"\\\\": "\\\\"} | {repr(bracket)[1:-1]: bracket for bracket in BRACKETS}
_IN_REPR = re.compile("|".join(map(re.escape, _FROM_REPR)))


class _Printable(str):
    """Keeps its literals where a template prints a whole tool with Python's `repr`."""

    __slots__ = ()

    def __repr__(self) -> str:
        return _IN_REPR.sub(lambda match: _FROM_REPR[match[0]], super().__repr__())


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
        self._brackets = {each: literal(tokenizer.encode_more(each)) for each in BRACKETS}

    def escape(self, text: str) -> str:
        """Returns escaped text that reads as `text` and encodes to no control token."""
        check_cancelled()
        text = whole_characters(text)
        if BRACKETS[0] in text or BRACKETS[1] in text:
            text = _BRACKET.sub(lambda match: self._brackets[match[0]], text)
        broken = 1
        while broken:  # Spellings can overlap, and one pass breaks only the first of two.
            text, broken = self._any_spelling.subn(_break, text)
        return text

    def escape_all(self, value: Any) -> Any:
        """Returns a copy of a JSON value with each string and key escaped."""
        if isinstance(value, str):
            text = self.escape(value)
            return _Printable(text) if BRACKETS[0] in text else text
        if isinstance(value, list | tuple):
            return [self.escape_all(item) for item in value]
        if isinstance(value, Mapping):
            return {self.escape_all(key): self.escape_all(item) for key, item in value.items()}
        return value

    def spell(self, tokens: Sequence[int]) -> str:
        """Returns escaped text that encodes to exactly these tokens.

        Control tokens, and short headers between them, are written as a template writes them.
        """
        runs = [list(run) for _, run in groupby(tokens, self._control_ids.__contains__)]
        parts = []
        for index, run in enumerate(runs):
            plain = run[0] in self._control_ids
            if not plain and len(run) <= _HEADER_TOKENS and 0 < index < len(runs) - 1:
                header = [runs[index - 1][-1], *run, runs[index + 1][0]]
                text = self._tokenizer.decode(header)
                plain = text.isascii() and self._tokenizer.encode(text) == header
            parts.append(self._tokenizer.decode(run) if plain else literal(run))
        return "".join(parts)

    def unescape(self, text: str) -> str:
        return LITERAL.sub(lambda match: self._tokenizer.decode(literal_ids(match[1])), text)

    def encode(self, text: str, *, first: bool = True) -> list[int]:
        """Tokenizes a short escaped text whole. `first` is false if it follows other text."""
        tokens: list[int] = []
        for index, part in enumerate(LITERAL.split(text)):
            if index % 2:
                tokens += literal_ids(part)
            elif index == 0 and first:
                tokens += self._tokenizer.encode(part)
            elif part:
                tokens += self._tokenizer.encode_more(part)
        return tokens


def _break(match: re.Match[str]) -> str:
    # The break goes before the first letter, where tokenizers tend to cut anyway.
    check_cancelled()
    letter = _FIRST_LETTER.search(match[0], 1)
    cut = letter.start() if letter else 1
    return match[0][:cut] + literal(()) + match[0][cut:]


def _any_of(words: Iterable[str]) -> re.Pattern[str]:
    """Matches the longest word. The pattern is a trie, because some models have thousands."""

    def branch(tails: list[str]) -> str:
        options = [
            re.escape(head) + branch([tail[1:] for tail in group]) if head else ""
            for head, group in groupby(tails, lambda tail: tail[:1])
        ]
        return options[0] if len(options) == 1 else f"(?:{'|'.join(options)})"

    ordered = sorted(words, reverse=True)
    return re.compile(branch(ordered) if ordered else "(?!)")
