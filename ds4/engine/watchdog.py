"""Lets the watchdog end a reply that the engine thread may yet come back to."""

import threading
import time
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from ds4.cache.messages import Resume
from ds4.engine.request import Listener, Outcome, Token
from ds4.errors import Ds4Error


class WatchedListener:
    """A listener that hears nothing after its first `finish` or `fail`."""

    def __init__(self, listener: Listener) -> None:
        self._listener = listener
        self._lock = threading.Lock()
        self.ended_at: float | None = None

    def start(self, resume: Resume) -> None:
        with self._lock:
            if self.ended_at is None:
                self._listener.start(resume)

    def progress(self, computed: int) -> None:
        with self._lock:
            if self.ended_at is None:
                self._listener.progress(computed)

    def score_prompt(self, tokens: Sequence[Token]) -> None:
        with self._lock:
            if self.ended_at is None:
                self._listener.score_prompt(tokens)

    def push(self, token: Token) -> bool:
        with self._lock:
            return self.ended_at is not None or self._listener.push(token)

    def take_forced(self) -> Sequence[int]:
        return self._listener.take_forced()

    def allowed(self) -> NDArray[np.int32] | None:
        return self._listener.allowed()

    def finish(self, outcome: Outcome) -> None:
        with self._lock:
            if self.ended_at is None:
                self._listener.finish(outcome)
                self.ended_at = time.monotonic()

    def fail(self, error: Ds4Error) -> None:
        with self._lock:
            if self.ended_at is None:
                self.ended_at = time.monotonic()
                self._listener.fail(error)
