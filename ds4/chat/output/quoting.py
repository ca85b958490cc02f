"""The one rule for quoting: a marker that stands in Markdown code is only text.

Code is a fence, or a span between backticks. A stray backtick opens no code, so in case of doubt
the reader looks ahead to see whether the code is closed. A call is also quoted by a block quote, an
indented block, quotation marks or an HTML code tag.
"""

import re
from copy import copy

from ds4.chat.output.scanner import Markers, Reading, Scanner, Sink

_PIECE = re.compile(r"[`~\n]|[^`~\n]+")
_LANGUAGE = re.compile(r"[\w+#.-]*\s*")
_QUOTING_LINE = re.compile(r" {0,3}>")
_QUOTING_LEAD = re.compile(r"""(?:\n\n(?: {4,}|\t+)|(?<!\S)["'“‘«] ?|<(?:code|pre)>\s?)\Z""")
_FENCE_LENGTH = 3
_LONGEST_QUOTED_THOUGHT_END = 4096
"""How many characters a fence may go on after a thought's closing marker, and still quote it."""
_MEMORY = 32


class _Code:
    """Follows a text, and knows whether its end is inside code."""

    def __init__(self) -> None:
        self.delimiter = ""
        """The run of backticks or tildes that opened the code. Empty outside code."""
        self.number = 0
        """Changes whenever code opens or closes."""
        self.is_fence = False
        self.is_empty = True
        self.on_first_line = False
        self.holds_marker = False
        """The code quotes a call, so a blank line in that call does not end it."""
        self.recent = ""
        self.line_start = ""
        self.in_quotation = False
        """This paragraph has quoted a call in another way than as code."""
        self._run = ""
        self._line_is_blank = self._opened_line = True
        self._first_line = ""
        self._inner_fences = 0

    def feed(self, text: str) -> None:
        for piece in _PIECE.findall(text):
            if piece in "`~" and self._run[:1] in ("", piece):
                self._run = (self._run + piece)[:_MEMORY]
                continue
            self.settle(piece[0])
            if piece in "`~":
                self._run = piece
            elif piece == "\n":
                self._end_line()
            else:
                self._add(piece)

    def settle(self, following: str) -> None:
        """Decides what the latest run of backticks or tildes means, given the next character."""
        run, self._run = self._run, ""
        starts_fence = len(run) >= _FENCE_LENGTH and self._line_is_blank
        if not run:
            return
        if self.is_fence:
            long_enough = run.startswith(self.delimiter)
            if long_enough and self._line_is_blank and following.isalnum():
                self._inner_fences += 1
            elif long_enough and (self._line_is_blank or following == "\n"):
                self._inner_fences -= 1
                if self._inner_fences < 0:
                    self._open("")
        elif run == self.delimiter:
            self._open("")
        elif (starts_fence and not self.holds_marker) or (
            run[0] == "`" and not self.delimiter and not self.recent.endswith("\\")
        ):
            self._open(run)
            self._line_is_blank, self.recent = False, self.recent + run[0]
            return
        self._add(run)

    def close(self) -> None:
        self._open("")

    def _open(self, delimiter: str) -> None:
        self.delimiter, self.number = delimiter, self.number + 1
        self.is_fence = self.holds_marker = False
        self.is_empty = self.on_first_line = True
        self._opened_line, self._first_line, self._inner_fences = self._line_is_blank, "", 0

    def _add(self, text: str) -> None:
        self.recent = (self.recent + text)[-_MEMORY:]
        self._first_line = (self._first_line + text)[:_MEMORY]
        self.line_start = (self.line_start + text)[:_MEMORY]
        if not text.isspace():
            self._line_is_blank = self.is_empty = False

    def _end_line(self) -> None:
        if self.on_first_line and len(self.delimiter) >= _FENCE_LENGTH:
            self.is_fence = self._opened_line or bool(_LANGUAGE.fullmatch(self._first_line))
        elif self.delimiter and self._line_is_blank and not (self.is_fence or self.holds_marker):
            self.close()
        self.in_quotation &= not self._line_is_blank
        self.on_first_line, self._line_is_blank, self.line_start = False, True, ""
        self.recent = self.recent[1 - _MEMORY :] + "\n"


class Prose:
    """Reads the text of a thought or an answer, and finds the markers in it that are not quoted.

    `before` is the part of the same text that was in the prompt.
    """

    def __init__(self, scanner: Scanner, sink: Sink, before: str = "") -> None:
        self._scanner, self._sink = scanner, sink
        self._code = _Code()
        self._code.feed(before)
        self._quoted_until = 0

    def write(self, text: str) -> None:
        self._code.feed(text)
        self._sink(text)

    def next_marker(self, markers: Markers) -> Reading[str | None]:
        """Passes text on up to a marker, quoted or not, and reads it. None at the end."""
        marker = yield from self._scanner.until(markers, self.write)
        self._code.settle(marker[0] if marker else "\n")
        return marker

    def quotes(self, marker: str, *, opens_call: bool = False) -> Reading[bool]:
        """Whether the marker just read is quoted.

        Running a call by mistake is worse than showing one. So a fence quotes even if it is never
        closed, and so does a span that starts with the marker.
        """
        code, scanner = self._code, self._scanner
        if code.delimiter and not (code.is_fence or code.is_empty or code.holds_marker):
            code.holds_marker = True
            if not scanner.may_reread:
                return True
            if not (yield from scanner.look(self._closes(marker))) and not scanner.cut:
                code.close()
        code.holds_marker = bool(code.delimiter)
        if opens_call and not code.holds_marker:
            is_set_off = _QUOTING_LINE.match(code.line_start) or _QUOTING_LEAD.search(code.recent)
            code.in_quotation |= is_set_off is not None
        return code.holds_marker or code.in_quotation

    def quotes_thought_end(self, marker: str, *, may_wait: bool) -> Reading[bool]:
        """Whether the marker just read, which would end a thought, is quoted.

        Missing the real end would hide the answer. So the code must close soon: a span on the
        marker's own line. Without `may_wait`, only a span that starts with the marker quotes it.
        """
        code, scanner = self._code, self._scanner
        if not code.is_fence and not (code.delimiter and code.on_first_line):
            return False
        if not may_wait:
            return code.is_empty and not code.is_fence
        if scanner.offset <= self._quoted_until:
            return True
        start = scanner.offset
        closes = yield from self._closes(marker, _LONGEST_QUOTED_THOUGHT_END, within_line=True)
        # A backtick that follows a space is likelier to open a span of the answer.
        rest = scanner.text(start).rstrip("`")
        opens = rest[-1:].isspace() and not rest.isspace()
        self._quoted_until = scanner.offset
        scanner.resume(start)
        return closes and (code.is_fence or not opens)

    def follows_word(self) -> bool:
        """Whether the marker just read stands in a sentence, after a word or an opening quote."""
        return re.search(r"""(?:[\w,:] |(?<!\S)["'(“*]{1,2})\Z""", self._code.recent) is not None

    def _closes(self, marker: str, most: int = -1, *, within_line: bool = False) -> Reading[bool]:
        """Reads on until the code closes, or for at most `most` characters."""
        scanner, code = self._scanner, copy(self._code)
        code.feed(marker)
        while most and code.number == self._code.number:
            char = yield from scanner.peek()
            if char != "`" and char != "~":
                code.settle(char or "\n")
            if not char or code.number != self._code.number:
                break
            if char == "\n" and within_line and not code.is_fence:
                return False
            code.feed(scanner.take(1))
            most -= 1
        return code.number != self._code.number
