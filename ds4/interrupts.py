"""What Ctrl-C does in the commands."""

import os
import signal
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager

INTERRUPTED = 128 + signal.SIGINT
"""The exit status after Ctrl-C."""


@contextmanager
def on_interrupt(action: Callable[[], object]) -> Iterator[None]:
    """Within the block, Ctrl-C calls `action` instead of raising KeyboardInterrupt."""
    previous = signal.getsignal(signal.SIGINT)
    # A script's background jobs ignore the signal, and are meant to go on doing so.
    if previous is not signal.SIG_IGN:
        signal.signal(signal.SIGINT, lambda *_: action())
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, previous)


def exit_on_interrupt() -> AbstractContextManager[None]:
    """For downloading and loading: an orderly exit would wait for their threads to finish."""
    return on_interrupt(lambda: os._exit(INTERRUPTED))
