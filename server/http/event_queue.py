"""Carries one response's events from the engine thread to the event loop."""

import asyncio
from collections import deque
from contextlib import suppress
from dataclasses import replace

from ds4.service.events import Event, Failed, Finished, PromptScored

BATCH_EVENTS = 64
"""A whole reply is encoded in batches of about this size, as events take more memory than JSON."""


class EventQueue:
    def __init__(self, *, eager: bool) -> None:
        """Unless it is `eager`, it wakes the loop only for a batch or for a choice's end."""
        self._eager = eager
        self._loop: asyncio.AbstractEventLoop | None = None
        self._events: deque[Event] = deque()
        self._ready = asyncio.Event()
        # Until the first `take`, there is no loop to wake, and that call does not wait.
        self._ready.set()
        self._wake_pending = True

    @property
    def backlog(self) -> int:
        return len(self._events)

    def put(self, event: Event, first_choice: int = 0) -> None:
        """Safe on any thread, and never blocks."""
        if first_choice:
            event = replace(event, choice=first_choice + event.choice)
        self._events.append(event)
        if self._wake_pending or self._loop is None:
            return
        urgent = self._eager or isinstance(event, Finished | Failed | PromptScored)
        if urgent or self.backlog >= BATCH_EVENTS:
            self._wake_pending = True
            with suppress(RuntimeError):  # The engine outlives the loop at shutdown.
                self._loop.call_soon_threadsafe(self.wake)

    def wake(self) -> None:
        """Make `take` return, with or without events. For the loop's thread only."""
        self._ready.set()

    async def take(self) -> list[Event]:
        """Everything that has arrived, so that a busy loop writes more at a time."""
        self._loop = asyncio.get_running_loop()
        await self._ready.wait()
        self._ready.clear()
        # Cleared before draining: an event that this call misses then wakes the next.
        self._wake_pending = False
        return [self._events.popleft() for _ in range(len(self._events))]
