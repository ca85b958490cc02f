"""Reads one quoted string for the reader of values: its escapes, and the place where it ends."""

import sys
from collections import Counter
from functools import cache

import regex

from ds4.chat.output.scanner import Markers, Reading, Sink
from ds4.chat.tools.reading.markup import OpenValue, accept_similar
from ds4.chat.tools.reading.nesting import Ending, Nesting
from ds4.chat.tools.reading.notation import Notation, escape

_JSON_ESCAPE = regex.compile(r'\\(?:["\\/bfnrt]|u[0-9a-fA-F]{4})')
_PYTHON_ESCAPE = regex.compile(r"\\(?:['\n]|x[0-9a-fA-F]{2}|U[0-9a-fA-F]{8})")
_PUNCTUATION = regex.compile(r"""(["']?)([\s,}\])]{0,64})""")
_CLOSER = regex.compile(r"[}\])]")


class StringReader:
    """Writes the inside of a JSON string, for the string whose opening quote was just read.

    `quote` is empty if the model left the opening quote out. A quote ends the string if the call
    goes on after it, and it does not pair with an earlier quote inside the string.
    """

    def __init__(self, nesting: Nesting, quote: str, sink: Sink, *, escapes: bool) -> None:
        self._scanner, self._notation, self._nesting = nesting.scanner, nesting.notation, nesting
        self._quote, self._escapes = quote, escapes
        self._value = OpenValue(nesting.scanner, sink)
        self._quotes_inside = Counter[str]()
        self._in_inner_quotes = False
        self._saw_stray_backslash = False
        self.sure = False
        """The string's end left no doubt."""

    def read(self) -> Reading[bool]:
        """False if a limit cut the string."""
        scanner, value = self._scanner, self._value
        signs = _signs(self._notation)
        while not value.ended and (sign := (yield from scanner.until(signs, self._write))):
            start = scanner.offset - len(sign)
            scanner.seek(start)
            if sign == "\\" and self._escapes:
                yield from self._read_escape()
            elif not (yield from self._read_quote(start)):
                yield from self._read_punctuation(start)
        return value.finish()

    def _write(self, text: str) -> None:
        self._value.write(escape(text))

    def _read_quote(self, start: int) -> Reading[bool]:
        scanner = self._scanner
        quotes = (self._quote,) if self._quote else self._notation.quotes
        if not (quote := (yield from accept_similar(scanner, quotes))):
            return False
        written, end = scanner.text(start), scanner.offset
        ending = yield from self._nesting.ending()
        doubtful = ending is not Ending.SURE and not self._in_inner_quotes
        if doubtful and (yield from scanner.accept(quote)):  # The quote may be doubled.
            if (yield from self._nesting.ending()) is Ending.SURE:
                ending, end = Ending.SURE, scanner.offset
            scanner.seek(end)
        if ending is Ending.SURE and written == quote and not self._in_inner_quotes:
            self._value.end(end)
            self.sure = True
        elif ending:
            self._value.may_end(end)
        # A quote that follows a letter or a digit opens nothing, as in `5" disk`.
        opens = not scanner.text(start - 1, start).isalnum()
        self._in_inner_quotes = opens and not self._in_inner_quotes
        self._write(scanner.text(start))
        return True

    def _read_punctuation(self, start: int) -> Reading[None]:
        """Looks for the end of a string whose closing quote is missing, or of another kind."""
        scanner = self._scanner
        found = yield from scanner.match(_PUNCTUATION)
        assert found
        quote, punctuation = found.groups()
        self._quotes_inside[quote] += 1
        unpaired = bool(quote) and self._quotes_inside[quote] % 2 == 1
        quotes = self._notation.quotes if unpaired else [self._quote] if self._quote else []
        brackets = yield from self._nesting.brackets_before(punctuation, quotes)
        kept = 0
        if brackets is not None:
            closers = [each.end() for each in _CLOSER.finditer(punctuation)]
            kept = closers[-brackets - 1] if len(closers) > brackets else 0
            kept += len(quote) if kept or not unpaired else 0
            self._write(found[0][:kept])
            resume = start + max(kept, len(quote))
            (self._value.may_end if self._quote else self._value.end)(resume)
        self._write(found[0][kept:] if found[0] else scanner.take(1))

    def _read_escape(self) -> Reading[None]:
        """Keeps a backslash that starts no escape, as in a regular expression or in LaTeX."""
        scanner, value = self._scanner, self._value
        python = self._notation.python or self._quote.startswith("'")
        if found := (yield from scanner.match(_JSON_ESCAPE)):
            letter = found[0][1]
            # After a stray backslash, \begin and \frac are likelier than control characters.
            if (letter in "bf" and self._saw_stray_backslash) or (letter == "/" and python):
                self._write(found[0])
                return
            if letter == '"' and self._saw_stray_backslash:  # The end of "C:\dir\", perhaps.
                ending = yield from self._nesting.ending()
                if ending is Ending.SURE:
                    value.may_end(scanner.offset, last=escape("\\"))
            value.write(found[0])
        elif python and (found := (yield from scanner.match(_PYTHON_ESCAPE))):
            digits = found[0][2:]
            code = int(digits, 16) if digits else ord(found[0][1])
            real = code <= sys.maxunicode and not 0xD800 <= code <= 0xDFFF
            self._write("" if found[0] == "\\\n" else chr(code) if real else found[0])
        elif scanner.ran_out:
            scanner.seek(scanner.length)
        else:
            self._saw_stray_backslash = True
            self._write(scanner.take(1))


@cache
def _signs(notation: Notation) -> Markers:
    """What stands where a string may end, or an escape begin."""
    initials = [marker[0] for marker in notation.ends]
    raw = notation.raw_quote
    headless = raw[1:] if raw[1:2].isalnum() else raw[1:2]  # It may lose its first character.
    return Markers(*"\\\"',}])\n", raw[:1], headless, *initials)
