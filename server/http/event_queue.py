"""Carries one response's events from the engine thread to the event loop."""

import asyncio
from collections import deque
from contextlib import suppress
from dataclasses import replace

from ds4.service.events import Event, Failed, Finished


class EventQueue:
    def __init__(self, *, eager: bool) -> None:
        """Unless it is `eager`, only a choice's end wakes the loop, so tokens cost it nothing."""
        self._eager = eager
        self._loop = asyncio.get_running_loop()
        self._events: deque[Event] = deque()
        self._ready = asyncio.Event()
        self._wake_pending = False

    @property
    def backlog(self) -> int:
        return len(self._events)

    def put(self, event: Event, first_choice: int = 0) -> None:
        """Safe on any thread, and never blocks."""
        if first_choice:
            event = replace(event, choice=first_choice + event.choice)
        self._events.append(event)
        if not self._wake_pending and (self._eager or isinstance(event, Finished | Failed)):
            self._wake_pending = True
            with suppress(RuntimeError):  # The engine outlives the loop at shutdown.
                self._loop.call_soon_threadsafe(self.wake)

    def wake(self) -> None:
        """Make `take` return, with or without events. For the loop's thread only."""
        self._ready.set()

    async def take(self) -> list[Event]:
        """Everything that has arrived, so that a busy loop writes more at a time."""
        await self._ready.wait()
        self._ready.clear()
        # Cleared before draining: an event that this call misses then wakes the next.
        self._wake_pending = False
        return [self._events.popleft() for _ in range(len(self._events))]
