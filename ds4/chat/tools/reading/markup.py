"""Finds a format's markup where the model misspelt it, left it out, or only wrote about it."""

import re
from collections.abc import Sequence

from ds4.chat.output.scanner import Reading, Scanner, Sink

_PIECE = re.compile(r"<[^<>\n]*>?|\[/?[A-Z_ ]+\]|[\[\]{}(),;]|[^\s<\[\]{}(),;]+")
_TYPOS_PER_CHARACTER = 0.38


def pieces(*markup: str) -> tuple[str, ...]:
    """The tags, brackets and words of some markup, in order."""
    return tuple(piece for text in markup for piece in _PIECE.findall(text))


def is_tag(piece: str) -> bool:
    return len(piece) > 3 and piece[0] in "<["


def accept_similar(scanner: Scanner, markers: Sequence[str]) -> Reading[str | None]:
    """Reads a marker, or a misspelling of one that is a tag, and returns the right spelling.

    The nearest by edit distance wins, and then the first listed. A misspelling keeps
    the tag's first or last character.
    """
    if exact := (yield from scanner.accept(*sorted(markers, key=len, reverse=True))):
        return exact
    start, first = scanner.offset, (yield from scanner.peek())
    rows = {marker: list(range(len(marker) + 1)) for marker in markers if is_tag(marker)}
    found = []
    while rows and (char := (yield from scanner.peek())) not in ("", "\n"):
        if char == "<" and scanner.offset > start:  # Another tag starts here.
            break
        scanner.take(1)
        for marker, above in list(rows.items()):
            row = rows[marker] = [above[0] + 1]
            for wanted, diagonal, up in zip(marker, above, above[1:], strict=False):
                row.append(min(diagonal + (wanted != char), up + 1, row[-1] + 1))
            most = int(len(marker) * _TYPOS_PER_CHARACTER)
            if row[-1] <= most and (first == marker[0] or char == marker[-1]):
                found.append((row[-1], char != marker[-1], scanner.offset, markers.index(marker)))
            if min(row) > most:
                del rows[marker]
    if not found or (not char and scanner.cut):
        scanner.seek(start)
        return None
    *_, end, index = min(found)
    scanner.seek(end)
    return markers[index]


def accept_similar_spaced(scanner: Scanner, markers: Sequence[str]) -> Reading[str | None]:
    start = scanner.offset
    yield from scanner.spaces()
    marker = yield from accept_similar(scanner, markers)
    if marker is None:
        scanner.seek(start)
    return marker


class OpenValue:
    """A value that is streaming, and whose text may hold what looks like its end.

    Text after the first doubtful end is held back. If a sure end follows, that text was part of
    the value. If the reply ends first, the value ended at the doubtful place.
    """

    def __init__(self, scanner: Scanner, sink: Sink) -> None:
        self.ended = False
        self._scanner, self._sink = scanner, sink
        self._held: list[str] = []
        self._resume: int | None = None
        self._last = ""
        self._despite_cut = False

    def write(self, text: str) -> None:
        if self._resume is not None:
            self._held.append(text)
        elif text:
            self._sink(text)

    def end(self, resume: int) -> None:
        """The value surely ends here, and the call goes on at the offset `resume`."""
        self._release()
        self._resume, self._last, self._despite_cut, self.ended = resume, "", True, True

    def may_end(self, resume: int, *, last: str = "", despite_cut: bool = False) -> None:
        """Notes a doubtful end. `last` is the rest of the value, if it turns out to end here.

        With `despite_cut`, it also ended here if a limit cuts the reply before a sure end.
        """
        if self._resume is None:
            self._resume, self._last, self._despite_cut = resume, last, despite_cut
            if not self._scanner.may_reread:
                self._despite_cut = self.ended = True

    def finish(self) -> bool:
        """Moves the scanner to where the call goes on. False if a limit cut the value."""
        if self._resume is not None and (self._despite_cut or not self._scanner.cut):
            self._scanner.resume(self._resume)
            self._sink(self._last)
            return True
        self._release()
        return not self._scanner.cut

    def _release(self) -> None:
        held, self._held, self._resume = "".join(self._held), [], None
        self.write(held)
