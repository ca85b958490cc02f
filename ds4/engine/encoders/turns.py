"""Makes encoders run between chat steps, although each model has a thread of its own.

An encoder's turn starts when the running steps end, and steps then wait for it. It is given up
after `_TURN_SECONDS`, and if a step has waited, encoders rest for as long as the turn took. Each
side waits only for a bounded time, and then runs beside the other.
"""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_TURN_SECONDS = 0.08
_STEP_PATIENCE_SECONDS = 0.2
"""From the start of a turn. One layer on one long input can take far longer than a turn."""
_ENCODER_PATIENCE_SECONDS = 3.0


class Turns:
    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._turns: dict[int, float] = {}
        """When each encoder thread's turn began. It is infinite while the thread awaits it."""
        self._running_steps = 0
        self._waiting_steps = 0
        self._rest_ends = 0.0

    @contextmanager
    def step(self) -> Iterator[None]:
        """Around one step of a chat model. Steps do not wait for each other."""
        with self._changed:
            self._waiting_steps += 1
            asked = time.monotonic()
            while self._turns:
                began = min(asked, *self._turns.values())
                if not self._changed.wait(began + _STEP_PATIENCE_SECONDS - time.monotonic()):
                    break
            self._waiting_steps -= 1
            self._running_steps += 1
        try:
            yield
        finally:
            with self._changed:
                self._running_steps -= 1
                self._changed.notify_all()

    @contextmanager
    def encoding(self) -> Iterator[Callable[[], None]]:
        """Around an encoder's batch. Yields a function to call wherever the batch can pause."""
        thread = threading.get_ident()

        def pause() -> None:
            if time.monotonic() > self._turns[thread] + _TURN_SECONDS:
                self._give_up(thread)
                self._take(thread)

        self._take(thread)
        try:
            yield pause
        finally:
            self._give_up(thread)

    def _take(self, thread: int) -> None:
        if (rest := self._rest_ends - time.monotonic()) > 0:
            time.sleep(rest)
        with self._changed:
            # A step that waited out the last turn goes first, however late its thread wakes.
            self._changed.wait_for(lambda: not self._waiting_steps, _STEP_PATIENCE_SECONDS)
            self._turns[thread] = float("inf")
            self._changed.wait_for(lambda: not self._running_steps, _ENCODER_PATIENCE_SECONDS)
            self._turns[thread] = time.monotonic()

    def _give_up(self, thread: int) -> None:
        with self._changed:
            now, began = time.monotonic(), self._turns.pop(thread)
            if self._waiting_steps:
                self._rest_ends = now + min(now - began, _STEP_PATIENCE_SECONDS)
            self._changed.notify_all()


turns = Turns()
"""The process has one device, and so one of these."""
