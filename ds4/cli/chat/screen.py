"""What the user sees: the answer on stdout, and all else on stderr."""

import io
import sys

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn
from rich.segment import Segment, Segments
from rich.style import Style

from ds4.errors import Ds4Error

_CONTROLS = (*range(0x20), *range(0x7F, 0xA0))
_HARMLESS = {code: f"\\x{code:02x}" for code in _CONTROLS if chr(code) not in "\n\t"}
_HARMLESS[ord("\r")] = ""

_DIM = Style(dim=True)
_WARNING = Style(color="yellow")


class Screen:
    """No text is read as markup, and no control character gets through.

    That holds for a pipe too, as most pipes end at a terminal.
    """

    def __init__(self) -> None:
        self._aside = Console(stderr=True)
        self._bar: Progress | None = None
        self._reasoning_open = False
        self._answer_open = False
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(errors="backslashreplace")

    def begin_prefill(self, cached: int, total: int) -> None:
        if self._aside.is_interactive and sys.stderr.isatty() and self._bar is None:
            self._bar = Progress(
                "Reading",
                BarColumn(),
                MofNCompleteColumn(),
                "tokens",
                TimeRemainingColumn(compact=True),
                console=self._aside,
                transient=True,
                redirect_stdout=False,
            )
            self._bar.add_task("", completed=cached, total=total)
            self._bar.start()

    def prefilled(self, tokens: int) -> None:
        if self._bar is not None:
            self._bar.update(self._bar.task_ids[0], completed=tokens)

    def reasoning(self, text: str) -> None:
        self._remove_bar()
        self._write_aside(text, _DIM)
        self._reasoning_open = True

    def answer(self, text: str) -> None:
        self._remove_bar()
        self._end_reasoning()
        _write_out(text)
        self._answer_open = not text.endswith("\n")

    def end_reply(self) -> None:
        self._remove_bar()
        self._end_reasoning()
        if self._answer_open:
            self._answer_open = False
            _write_out("\n")

    def note(self, text: str) -> None:
        """Shows a line of status, but only on a terminal."""
        if sys.stderr.isatty():
            self._write_aside(f"{text}\n", _DIM)

    def warn(self, text: str) -> None:
        self._write_aside(f"{text}\n", _WARNING)

    def _remove_bar(self) -> None:
        if self._bar is not None:
            self._bar.stop()
            self._bar = None

    def _end_reasoning(self) -> None:
        if self._reasoning_open:
            self._reasoning_open = False
            self._write_aside("\n\n", None)

    def _write_aside(self, text: str, style: Style | None) -> None:
        # rich neither wraps a Segment nor expands its tabs.
        self._aside.print(Segments([Segment(text.translate(_HARMLESS), style)]), crop=False)


def _write_out(text: str) -> None:
    try:
        print(text.translate(_HARMLESS), end="", flush=True)
    except BrokenPipeError:
        raise
    except OSError as error:
        raise Ds4Error(f"cannot write the answer: {error.strerror}") from error
