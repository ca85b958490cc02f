"""What the watchdog thread needs to notice a stuck step, and to end the replies that wait on it."""

import threading
import time
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from ds4.cache.messages import Resume
from ds4.engine.request import Listener, Outcome, Token
from ds4.errors import Ds4Error


class AwakeClock:
    """Counts the seconds in which the process runs, and leaves out sleep and suspension.

    One thread must call `tick` at least every `longest_gap` seconds. A longer gap counts as only
    that long, because the whole process must have stood still.
    """

    def __init__(self, longest_gap: float) -> None:
        self._longest_gap = longest_gap
        self._last_tick = 0.0, time.monotonic()

    def now(self) -> float:
        seconds, ticked_at = self._last_tick
        return seconds + min(time.monotonic() - ticked_at, self._longest_gap)

    def tick(self) -> None:
        self._last_tick = self.now(), time.monotonic()


class WatchedListener:
    """Passes calls on until the first `finish` or `fail`, and none after it.

    The watchdog can then fail a reply that the engine thread may yet come back to.
    """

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

    def inevitable(self) -> list[int]:
        return self._listener.inevitable()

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
