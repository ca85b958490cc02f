"""Tracebacks without exceptions' messages, which can quote a prompt or a reply."""

import logging
import traceback
from collections.abc import Iterator
from typing import Any


class PrivateFormatter(logging.Formatter):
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
