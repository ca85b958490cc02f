"""The commands' log, on standard error."""

import logging
import os
import select
import traceback
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

_STDERR = 2
_PATIENCE_SECONDS = 0.2


def show_log(level: int, private: bool = False) -> None:
    """A `private` log leaves out exceptions' messages, which can quote a prompt or a reply."""
    formatter = _PrivateFormatter if private else logging.Formatter
    handler = _DroppingHandler()
    handler.setFormatter(formatter("%(asctime)s %(levelname)s %(message)s", "%H:%M:%S"))
    logging.basicConfig(handlers=[handler])
    logging.getLogger("ds4").setLevel(level)


class _DroppingHandler(logging.Handler):
    """Drops lines that nobody reads. Waiting on a full pipe would stop every thread that logs."""

    _dropped = 0

    def emit(self, record: logging.LogRecord) -> None:
        try:
            text = f"{self.format(record)}\n"
        except Exception:
            self.handleError(record)
            return
        if self._dropped:
            text = f"\n{self._dropped} lines of the log were dropped, as nothing read it\n{text}"
        data = text.encode(errors="backslashreplace")
        patience = 0 if self._dropped else _PATIENCE_SECONDS
        with suppress(OSError):
            # A pipe that is writable takes PIPE_BUF bytes without blocking.
            while data and select.select([], [_STDERR], [], patience)[1]:
                data = data[os.write(_STDERR, data[: select.PIPE_BUF]) :]
        self._dropped = self._dropped + 1 if data else 0


class _PrivateFormatter(logging.Formatter):
    def formatException(self, ei: Any) -> str:  # noqa: N802
        chain = "\nIt led to:\n".join(map(_describe, reversed(list(_causes(ei[1])))))
        return f"{chain} (--trace shows the message)"


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__ if error.__suppress_context__ else error.__context__


def _describe(error: BaseException) -> str:
    frames = "".join(traceback.format_tb(error.__traceback__))
    return f"Traceback (most recent call last):\n{frames}{type(error).__name__}"
