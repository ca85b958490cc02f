"""Tracks the open objects and arrays of a call, and judges where a string or a word ends."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum

import regex

from ds4.chat.output.scanner import Reading, Scanner
from ds4.chat.tools.reading.keys import Keys
from ds4.chat.tools.reading.markup import accept_similar, is_tag
from ds4.chat.tools.reading.notation import Notation

PUNCTUATION = regex.compile(r"[\s,;.:}\])]{1,64}")
_END = "<end>"


class Ending(IntEnum):
    """How likely it is that a value ends at some place."""

    NO = 0
    MAYBE = 1
    SURE = 2


@dataclass
class Container:
    closer: str
    is_object: bool
    empty: bool = True

    @property
    def has_keywords(self) -> bool:
        """It is the argument list of a Python-style call."""
        return self.is_object and self.closer == ")"


class Nesting:
    """No method moves the scanner. `next_calls` are texts with which another call can start."""

    def __init__(
        self, scanner: Scanner, notation: Notation, keys: Keys, next_calls: Sequence[str]
    ) -> None:
        self.scanner, self.notation, self.keys = scanner, notation, keys
        self._next_calls = next_calls
        self.open: list[Container] = []

    def markup(self) -> Reading[str | None]:
        """The marker that comes next, if it can follow arguments. The text's end counts as one."""
        return self.scanner.look(self._read_markup())

    def ending(self) -> Reading[Ending]:
        """How well the call goes on from here, after what may be the end of a value."""
        ending = yield from self.scanner.look(self._read_ending())
        return Ending.SURE if self.scanner.ran_out else ending

    def brackets_before(self, punctuation: str, quotes: Sequence[str]) -> Reading[int | None]:
        """If the call goes on after this punctuation, the most brackets that it can have closed.

        One of `quotes` after a comma starts the next item. With none, any text does.
        """
        scanner, depth = self.scanner, len(self.open)
        closers = sum(map(punctuation.count, "}])"))
        marker = yield from self.markup()
        if marker and not scanner.ran_out and (is_tag(marker) or closers):
            return depth + self.notation.outer_brackets
        envelope = bool(self.notation.outer_keys)
        all_closed = closers >= depth + envelope
        if all_closed and (yield from scanner.look(scanner.accept(*self._next_calls))):
            return depth + envelope
        if "," not in punctuation:
            return None
        key, _ = yield from self.keys.peek()
        next_item = not quotes or (yield from scanner.look(scanner.accept(*quotes)))
        if key and (next_item or (key in self.keys.unused and not self.notation.is_json)):
            return depth - 1 + self.keys.is_call_id(key)
        return depth - 1 if next_item and not self.open[-1].is_object else None

    def _read_markup(self) -> Reading[str | None]:
        scanner, ends = self.scanner, self.notation.ends
        if (yield from scanner.accept_end(*ends)):
            return _END
        if (yield from scanner.peek()) == "<":
            return (yield from accept_similar(scanner, ends))
        return (yield from scanner.accept(*ends))  # An array can resemble `[TOOL_CALLS]`.

    def _read_ending(self) -> Reading[Ending]:
        scanner, inner, keys = self.scanner, self.open[-1], self.keys
        start = scanner.offset
        yield from scanner.spaces()
        spaced, char = scanner.offset > start, (yield from scanner.peek())
        if char == inner.closer or (char == "," and not inner.is_object):
            return Ending.SURE
        if (yield from self._read_markup()):
            return Ending.SURE
        if spaced and (yield from scanner.accept("// ", "# ")):
            return Ending.MAYBE
        yield from scanner.match(PUNCTUATION)
        yield from scanner.spaces()
        follows = yield from scanner.peek()
        key, quoted = yield from keys.peek()
        if key in keys.unused and (quoted or not self.notation.is_json):
            return Ending.SURE
        if not inner.is_object:
            next_item = follows in "\"'<" or (spaced and follows in "-0123456789")
        elif char == "," and (yield from keys.read(keyword=inner.has_keywords)) is not None:
            return Ending.SURE
        else:
            next_item = spaced and key is not None
        return Ending.MAYBE if char in ",;}])" or next_item else Ending.NO
