"""Reads a string, a number or a constant for the reader of values."""

import json
import math
from collections.abc import Set

import regex

from ds4.chat.output.scanner import Reading, Sink
from ds4.chat.tools.reading.markup import accept_similar
from ds4.chat.tools.reading.nesting import Nesting
from ds4.chat.tools.reading.strings import StringReader

_CONSTANTS = {"true": "true", "false": "false", "null": "null", "none": "null"}
_WORD = regex.compile(r"[\w.+-]{1,4096}")


class ScalarReader:
    def __init__(self, nesting: Nesting) -> None:
        self._scanner, self._notation, self._nesting = nesting.scanner, nesting.notation, nesting
        self.saw_bare_text = False

    def is_next(self) -> Reading[bool]:
        """Whether a quoted string, a number or a constant comes next."""
        scanner = self._scanner
        word = yield from scanner.look(scanner.match(_WORD))
        quote = yield from scanner.look(scanner.accept(*self._notation.quotes))
        return bool(quote or (word and scalar_json(word[0])))

    def read(self, sink: Sink, types: Set[str]) -> Reading[None]:
        """Writes the value as JSON. Text that is no number or constant is a string."""
        scanner, start = self._scanner, self._scanner.offset
        if (yield from self.read_quoted(sink)) is not None:
            return
        if word := (yield from scanner.match(_WORD)):
            value = scalar_json(word[0])
            for key in self._nesting.keys.unused:  # The comma before the next key may be missing.
                if value is None and (value := scalar_json(word[0].removesuffix(key))):
                    scanner.seek(scanner.offset - len(key))
            if types and "string" not in types:
                yield from scanner.accept('"')
            if value and (yield from self._nesting.ending()):
                sink("" if scanner.cut and scanner.offset == scanner.length else value)
                return
            scanner.seek(start)
        if scanner.ran_out:
            scanner.seek(scanner.length)
        else:
            self.saw_bare_text = True
            yield from self._string("", sink, escapes=True)

    def read_quoted(self, sink: Sink) -> Reading[bool | None]:
        """None if no quote comes next, and False if a limit cut the string."""
        scanner, notation = self._scanner, self._notation
        raw = notation.python and (yield from scanner.look(scanner.accept('r"', "r'")))
        scanner.take(1 if raw else 0)
        if not (quote := (yield from accept_similar(scanner, notation.quotes))):
            return None
        return (
            yield from self._string(quote, sink, escapes=not raw and quote != notation.raw_quote)
        )

    def _string(self, quote: str, sink: Sink, *, escapes: bool) -> Reading[bool]:
        scanner, start = self._scanner, self._scanner.offset
        sink('"')
        if (yield from scanner.accept(quote)) and not (yield from self._nesting.ending()):
            # The opening quote is doubled, unless the string reads well with a quote in front.
            scanner.seek(start)
            trial = StringReader(self._nesting, quote, lambda _: None, escapes=escapes)
            if scanner.may_reread:
                yield from trial.read()
            start += 0 if trial.sure else len(quote)
        scanner.seek(start)
        whole = yield from StringReader(self._nesting, quote, sink, escapes=escapes).read()
        sink('"' if whole else "")
        return whole


def scalar_json(word: str) -> str | None:
    """The JSON for a finite number, or for a constant in JSON's or Python's spelling."""
    if word.lower() in _CONSTANTS:
        return _CONSTANTS[word.lower()]
    try:
        return word if word[-1:].isdigit() and math.isfinite(json.loads(word)) else None
    except (ValueError, OverflowError, RecursionError):
        return None
