"""Lets a worker thread stop preparing a request whose client has left."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from ds4.errors import Ds4Error

_client_left: ContextVar[threading.Event | None] = ContextVar("client_left", default=None)


class AbandonedError(Ds4Error):
    """The work was stopped because nobody waits for it any more."""


@contextmanager
def cancellable(client_left: threading.Event) -> Iterator[None]:
    """Within the block, `check_cancelled` on this thread raises once the event is set."""
    previous = _client_left.set(client_left)
    try:
        yield
    finally:
        _client_left.reset(previous)


def check_cancelled() -> None:
    """Call this between bounded pieces of work. Outside `cancellable` it does nothing."""
    event = _client_left.get()
    if event is not None and event.is_set():
        raise AbandonedError("the client left before its request was prepared")
