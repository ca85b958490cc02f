"""What Ctrl-C, SIGTERM and SIGHUP do in the commands."""

import os
import signal
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

INTERRUPTED = 128 + signal.SIGINT
"""The exit status after Ctrl-C."""

STOP_SIGNALS = (signal.SIGTERM, signal.SIGHUP)
"""SIGHUP comes when the terminal closes."""


@contextmanager
def on_signals(numbers: Iterable[int], handler: Callable[[int, Any], object]) -> Iterator[None]:
    """A signal that is ignored stays so, as nohup and a script's background jobs expect."""
    with ExitStack() as stack:
        for number in numbers:
            if signal.getsignal(number) is not signal.SIG_IGN:
                stack.callback(signal.signal, number, signal.signal(number, handler))
        yield


def on_interrupt(action: Callable[[], object]) -> AbstractContextManager[None]:
    """Within the block, Ctrl-C calls `action` instead of raising KeyboardInterrupt."""
    return on_signals([signal.SIGINT], lambda *_: action())


def exit_on_interrupt() -> AbstractContextManager[None]:
    """For downloading and loading: an orderly exit would wait for their threads to finish."""
    return on_interrupt(lambda: os._exit(INTERRUPTED))


@contextmanager
def always_closing(close: Callable[[], None]) -> Iterator[None]:
    """Calls `close` after the block. A stop signal ends the block, and then the process.

    No stop signal cuts `close` short, since a terminal that closes sends SIGHUP twice.
    """
    received, is_closing = None, False

    def stop(number: int, _: object) -> None:
        nonlocal received
        if not (received or is_closing):
            received = number
            raise SystemExit(128 + number)

    with on_signals(STOP_SIGNALS, stop):
        try:
            yield
        finally:
            is_closing = True
            close()
            if received:
                # A normal exit would flush output to a terminal or a pipe that may be gone.
                signal.signal(received, signal.SIG_DFL)
                signal.raise_signal(received)
