"""Reads text that arrives in pieces.

Readers are generators that yield when they need more text. They are written as if the whole
reply were there, and give the same result wherever the pieces begin and end.
"""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Generator
from typing import Self, TypeVar

import regex

T = TypeVar("T")
Reading = Generator[None, None, T]
Sink = Callable[[str], None]

_LONGEST_HEAD = 512
_LONGEST_PIECE = 256
_LONG_REWIND = 600
_MOST_LONG_REWINDS = 8


class Markers:
    """Strings to look for, which may be split between pieces."""

    def __init__(self, *markers: str) -> None:
        self._sorted = sorted({marker for marker in markers if marker})
        self._longest = max(map(len, self._sorted), default=0)
        initials = "".join({re.escape(marker[0]) for marker in self._sorted})
        self._initial = re.compile(f"[{initials}]" if initials else "(?!)")
        self._any = re.compile("|".join(map(re.escape, self._sorted)))

    def find(self, text: str) -> tuple[int, str | None]:
        """The marker that ends first and its start, or else where one may be starting."""
        if not self._initial.search(text):
            return len(text), None
        if found := self._any.search(text):
            while inner := self._any.search(text, found.start() + 1, found.end() - 1):
                found = inner
            return found.start(), found[0]
        for initial in self._initial.finditer(text, max(len(text) - self._longest + 1, 0)):
            tail = text[initial.start() :]
            index = bisect_left(self._sorted, tail)
            if index < len(self._sorted) and self._sorted[index].startswith(tail):
                return initial.start(), None
        return len(text), None


class Scanner:
    """A position in a growing text. A method that finds nothing leaves the position unchanged."""

    def __init__(self) -> None:
        self.length = 0
        self.cut = False
        """A limit ended the text, and not the end of the turn."""
        self.ran_out = False
        """A reader needed text past such a limit."""
        self._closed = False
        self._pieces: list[str] = []
        self._starts: list[int] = []
        self._buffer = ""
        """The unread rest of the pieces before `_next`. It stays short after a long rewind."""
        self._next = 0
        self._long_rewinds = 0

    @classmethod
    def over(cls, text: str) -> Self:
        """A scanner of a whole text, whose readers never yield."""
        scanner = cls()
        scanner.feed(text)
        scanner.close(cut=False)
        return scanner

    @property
    def offset(self) -> int:
        loaded = self._starts[self._next] if self._next < len(self._starts) else self.length
        return loaded - len(self._buffer)

    @property
    def unread(self) -> str:
        return self.text(self.offset, self.length)

    @property
    def may_reread(self) -> bool:
        """False after several long rewinds, so that no text can make reading quadratic."""
        return self._long_rewinds < _MOST_LONG_REWINDS

    def feed(self, text: str) -> None:
        for start in range(0, len(text), _LONGEST_PIECE):
            self._starts.append(self.length + start)
            self._pieces.append(text[start : start + _LONGEST_PIECE])
        self.length += len(text)

    def close(self, *, cut: bool) -> None:
        self._closed, self.cut = True, cut

    def seek(self, offset: int) -> None:
        self._long_rewinds += self.offset - offset > _LONG_REWIND
        if self._pieces:
            self._next = bisect_right(self._starts, offset)
            self._buffer = self._pieces[self._next - 1][offset - self._starts[self._next - 1] :]

    def resume(self, offset: int) -> None:
        """Like `seek`, after a look ahead whose outcome is settled even if it met a limit."""
        self.seek(offset)
        self.ran_out = False

    def text(self, start: int, end: int | None = None) -> str:
        """The text between two offsets. `end` defaults to the position."""
        end = self.offset if end is None else end
        if start >= end:
            return ""
        first, last = bisect_right(self._starts, start) - 1, bisect_left(self._starts, end)
        base = self._starts[first]
        return "".join(self._pieces[first:last])[start - base : end - base]

    def take(self, count: int) -> str:
        while len(self._buffer) < count and self._load():
            pass
        taken, self._buffer = self._buffer[:count], self._buffer[count:]
        return taken

    def peek(self) -> Reading[str]:
        """The next character, left unread. Empty at the end."""
        if not self._buffer:
            yield from self._more()
        return self._buffer[:1]

    def look(self, reading: Reading[T]) -> Reading[T]:
        """What a reader finds here, with the text left unread."""
        start = self.offset
        found = yield from reading
        self.seek(start)
        return found

    def spaces(self) -> Reading[None]:
        while (yield from self.peek()).isspace():
            self._buffer = self._buffer.lstrip()

    def accept(self, *options: str) -> Reading[str | None]:
        """Reads the first of the options that comes next."""
        for option in options:
            while len(self._buffer) < len(option) and option.startswith(self._buffer):
                if not (yield from self._more()):
                    break
            if option and self._buffer.startswith(option):
                return self.take(len(option))
        return None

    def accept_spaced(self, *options: str) -> Reading[str | None]:
        """Like `accept`, past whitespace."""
        start = self.offset
        yield from self.spaces()
        option = yield from self.accept(*options)
        if option is None:
            self.seek(start)
        return option

    def match(self, pattern: regex.Pattern[str]) -> Reading[regex.Match[str] | None]:
        """Reads a match of a pattern, whose length must be bounded.

        More text must not be able to change a match that ends before the text does. So the
        pattern may not end in an optional group of several characters.
        """
        while found := pattern.match(self._buffer, partial=True):
            if not found.partial and found.end() < len(self._buffer):
                break
            if not (yield from self._more()):
                found = pattern.match(self._buffer)
                break
        self.take(found.end() if found else 0)
        return found

    def accept_end(self, *options: str) -> Reading[bool]:
        """Reads the rest if it is only whitespace, and perhaps the start of one of the options."""
        start = self.offset
        yield from self.spaces()
        while any(option.startswith(self._buffer) for option in ("", *options)):
            if not (yield from self._more()):
                self._buffer = ""
                return True
        self.seek(start)
        return False

    def until(self, markers: Markers, sink: Sink) -> Reading[str | None]:
        """Passes text on as it comes, and reads the marker that ends it. None at the end."""
        while True:
            start, marker = markers.find(self._buffer)
            if start:
                sink(self.take(start))
            if marker is not None:
                return self.take(len(marker))
            if not (yield from self._more()):
                if self._buffer:
                    sink(self.take(len(self._buffer)))
                return None

    def head(self, markers: Markers) -> Reading[tuple[str, str | None]]:
        """Reads a short text and the marker after it. The marker is None if none comes soon."""
        while True:
            start, marker = markers.find(self._buffer)
            if start > _LONGEST_HEAD:
                return self.take(_LONGEST_HEAD), None
            if marker is not None:
                return self.take(start), self.take(len(marker))
            if not (yield from self._more()):
                return self.take(min(len(self._buffer), _LONGEST_HEAD)), None

    def _more(self) -> Reading[bool]:
        """Adds the next piece to the buffer, and waits for it if need be. False at the end."""
        while not self._load():
            if self._closed:
                self.ran_out = self.cut
                return False
            yield
        return True

    def _load(self) -> bool:
        if self._next == len(self._pieces):
            return False
        self._buffer += self._pieces[self._next]
        self._next += 1
        return True


def result(reading: Reading[T]) -> T:
    """Runs a reader of a whole text."""
    try:
        next(reading)
    except StopIteration as stop:
        value: T = stop.value
        return value
    raise AssertionError("the reader's scanner is not closed")
