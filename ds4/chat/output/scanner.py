"""Reads text that arrives in pieces.

Readers are generators that yield when they need more text, so they are written as if the
whole reply were there, and give the same result however it is cut.
"""

import re
from collections.abc import Callable, Generator
from typing import TypeVar

T = TypeVar("T")
Reading = Generator[None, None, T]
Sink = Callable[[str], None]

_LONGEST_HEAD = 512


class Markers:
    """Strings to look for, which may be cut anywhere."""

    def __init__(self, *markers: str) -> None:
        self._markers = [marker for marker in markers if marker]
        self._longest = max(map(len, self._markers), default=0)
        initials = "".join({re.escape(marker[0]) for marker in self._markers})
        self._initial = re.compile(f"[{initials}]" if initials else "(?!)")

    def find(self, text: str) -> tuple[int, str | None]:
        """The marker that ends first and its start, or else where one may be starting."""
        if not self._initial.search(text):
            return len(text), None
        found = [
            (start + len(marker), start, marker)
            for marker in self._markers
            if (start := text.find(marker)) >= 0
        ]
        if found:
            return min(found)[1:]
        for initial in self._initial.finditer(text, max(len(text) - self._longest + 1, 0)):
            tail = text[initial.start() :]
            if any(marker.startswith(tail) for marker in self._markers):
                return initial.start(), None
        return len(text), None


class Scanner:
    def __init__(self) -> None:
        self.unread = ""
        self.closed = False
        self.cut = False
        """Closed by a limit, and not by the end of the turn."""
        self._pieces: list[str] = []
        self._length = 0

    @property
    def offset(self) -> int:
        return self._length - len(self.unread)

    @property
    def exhausted(self) -> bool:
        return self.closed and not self.unread

    def feed(self, text: str) -> None:
        self._pieces.append(text)
        self._length += len(text)
        self.unread += text

    def close(self, *, cut: bool) -> None:
        self.closed, self.cut = True, cut

    def rewind(self, offset: int) -> None:
        wanted, pieces = self._length - offset, []
        for piece in reversed(self._pieces):
            if wanted <= 0:
                break
            pieces.append(piece[-wanted:])
            wanted -= len(piece)
        self.unread = "".join(reversed(pieces))

    def take(self, count: int) -> str:
        taken, self.unread = self.unread[:count], self.unread[count:]
        return taken

    def peek(self) -> Reading[str]:
        """The next character, left unread. Empty at the end."""
        while not self.unread and not self.closed:
            yield
        return self.unread[:1]

    def spaces(self) -> Reading[None]:
        while (yield from self.peek()).isspace():
            self.unread = self.unread.lstrip()

    def accept(self, *options: str) -> Reading[str | None]:
        """Reads the option that comes next, if one does."""
        while True:
            for option in options:
                if self.unread.startswith(option):
                    return self.take(len(option))
            if self.closed or not any(option.startswith(self.unread) for option in options):
                return None
            yield

    def accept_spaced(self, *options: str) -> Reading[str | None]:
        """Like `accept`, past whitespace, which stays unread if no option follows."""
        start = self.offset
        yield from self.spaces()
        option = yield from self.accept(*options)
        if option is None:
            self.rewind(start)
        return option

    def ends_within(self, *options: str) -> bool:
        """Whether the text ends here, or partway through one of the options."""
        rest = self.unread.lstrip()
        return self.closed and any(option.startswith(rest) for option in options)

    def until(self, markers: Markers, sink: Sink) -> Reading[str | None]:
        """Passes text on as it comes, and reads the marker that ends it. None at the end."""
        while True:
            start, marker = markers.find(self.unread)
            if marker is None and self.closed:
                start = len(self.unread)
            if start:
                sink(self.take(start))
            if marker is not None:
                return self.take(len(marker))
            if self.closed:
                return None
            yield

    def head(self, markers: Markers) -> Reading[tuple[str, str | None]]:
        """A short text and the marker after it. The marker is None if none comes soon."""
        while True:
            start, marker = markers.find(self.unread)
            if start > _LONGEST_HEAD:
                return self.take(_LONGEST_HEAD), None
            if marker is not None:
                return self.take(start), self.take(len(marker))
            if self.closed:
                return self.take(len(self.unread)), None
            yield
