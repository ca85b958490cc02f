"""The one thread that owns MLX, as other threads see it."""

import itertools
import logging
import queue
import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from dataclasses import dataclass, replace
from operator import methodcaller
from typing import TYPE_CHECKING

from ds4.cache.messages import Rebuild
from ds4.engine.encoders.turns import turns
from ds4.engine.request import Listener, Request
from ds4.engine.sequence import Sequence
from ds4.engine.status import Status
from ds4.engine.watchdog import AwakeClock, WatchedListener
from ds4.errors import EngineError
from ds4.laptop import MemoryPressure, SleepBlocker, memory_pressure
from ds4.tokens import ModelInput

if TYPE_CHECKING:
    from ds4.engine.loop import StepLoop

log = logging.getLogger(__name__)

_DELIVERY_GRACE = 1.0
"""Seconds that background work waits for a finished reply to reach a slow client."""

_WATCH_SECONDS = 1.0

Message = Callable[["StepLoop"], None]
Wait = Callable[[queue.SimpleQueue[Message], float | None], Message]


@dataclass(frozen=True)
class Ticket:
    """A submitted request."""

    sequence: Sequence
    listener: WatchedListener


class Engine:
    def __init__(
        self,
        build: Callable[[], "StepLoop"],
        release: Callable[[], None],
        step_timeout: float,
        wait: Wait = lambda mail, seconds: mail.get(timeout=seconds),
    ) -> None:
        """Runs `build` on the new thread and waits for it. `release` is that thread's last act."""
        self._step_timeout = step_timeout
        self._watch_seconds = min(_WATCH_SECONDS, step_timeout / 8)
        self._clock = AwakeClock(2 * self._watch_seconds)
        self._wait = wait
        self._mail: queue.SimpleQueue[Message] = queue.SimpleQueue()
        self._numbers = itertools.count(1)
        self._lock = threading.Lock()
        self._open: set[Ticket] = set()
        self._idle_waiters: list[threading.Event] = []
        self._closed = threading.Event()
        self._status = Status()
        self._step_began: float | None = None

        built: Future[None] = Future()
        self._thread = threading.Thread(
            target=self._main, args=(build, release, built), name="ds4-engine", daemon=True
        )
        self._thread.start()
        built.result()
        threading.Thread(target=self._watch, name="ds4-watchdog", daemon=True).start()

    def submit(self, request: Request, listener: Listener) -> Ticket:
        watched = WatchedListener(listener)
        ticket = Ticket(Sequence(next(self._numbers), request, watched), watched)
        with self._lock:
            if self._closed.is_set():
                raise EngineError("the engine has shut down")
            self._open.add(ticket)
            self._mail.put(lambda loop: loop.scheduler.waiting.append(ticket.sequence))
        return ticket

    def release(self, ticket: Ticket) -> None:
        """The client has all that it will get: cancel what still runs."""
        ticket.sequence.cancel_requested = True
        with self._lock:
            self._open.discard(ticket)
        self._mail.put(lambda loop: None)

    def prefetch(
        self,
        turn: Ticket,
        prefix: Iterable[int] | ModelInput,
        marks: Iterable[int],
        keeps_reply: bool = False,
    ) -> None:
        """Queue the rebuild of `prefix`, which the turn's conversation is expected to go on from.

        With `keeps_reply`, the turn's own state stays too, so that its reply can be continued.
        """
        sequence = turn.sequence
        prompt = sequence.input.keys[: sequence.prompt_length]
        job = Rebuild(sequence.number, prompt, ModelInput.copy_of(prefix), set(marks), keeps_reply)
        self._mail.put(lambda loop: loop.cache.prefetch(job))

    def post(self, message: Message) -> None:
        """Has the engine thread call `message` between two steps."""
        self._mail.put(message)

    def wait_until_idle(self, most_seconds: float | None = None) -> None:
        """Returns once no request or background work is left."""
        idle = threading.Event()
        with self._lock:
            if self._closed.is_set():
                return
            self._mail.put(lambda loop: self._idle_waiters.append(idle))
        idle.wait(most_seconds)

    def status(self) -> Status:
        began = self._step_began
        stalled = 0.0 if began is None else self._clock.now() - began
        healthy = stalled < self._step_timeout and not self._closed.is_set()
        return replace(self._status, stalled_seconds=stalled, healthy=healthy)

    def close(self) -> None:
        with self._lock:
            self._closed.set()
        self._mail.put(lambda loop: None)
        self._thread.join(self._step_timeout)

    def _main(
        self, build: Callable[[], "StepLoop"], release: Callable[[], None], built: Future[None]
    ) -> None:
        try:
            self._serve(build, built)
        except BaseException as error:
            if built.done():
                log.exception("The engine stopped")
            else:
                built.set_exception(error)
        finally:
            with self._lock:
                self._closed.set()
            self._fail_open("the engine has shut down")
            for waiter in self._idle_waiters:
                waiter.set()
            release()

    def _serve(self, build: Callable[[], "StepLoop"], built: Future[None]) -> None:
        loop = build()
        self._budget = loop.budget
        self._status = loop.status()
        built.set_result(None)
        wait_seconds: float | None = None
        while not self._closed.is_set():
            if self._read_mail(loop, wait_seconds):
                # New work shows in the status before its first step, which may be long.
                self._status = loop.status()
            self._step_began = self._clock.now()
            wait_seconds = self._work(loop)
            self._step_began = None
            self._status = loop.status()
            while wait_seconds is None and self._idle_waiters:
                self._idle_waiters.pop().set()
        self._read_mail(loop, 0)
        loop.close()

    def _work(self, loop: "StepLoop") -> float | None:
        """Returns how long to wait for mail next. None is until some comes."""
        if loop.has_requests:
            with turns.step():
                loop.step()
            if loop.cache.is_save_due and not self._delivery_wait():
                loop.cache.save_between_steps()
            return 0
        if delivery := self._delivery_wait():
            return delivery
        return loop.background()

    def _read_mail(self, loop: "StepLoop", wait_seconds: float | None) -> bool:
        """Returns whether there was any."""
        if wait_seconds == 0 and self._mail.empty():
            return False
        try:
            if wait_seconds != 0:
                self._wait(self._mail, wait_seconds)(loop)
        except queue.Empty:
            return False
        while not self._mail.empty():
            self._mail.get()(loop)
        return True

    def _delivery_wait(self) -> float:
        """No cache work runs while a response's last bytes are on their way.

        A response of several choices has no last bytes until all of them have ended.
        """
        with self._lock:
            tickets = [(each.sequence.request.group, each.listener.ended_at) for each in self._open]
        running = {group for group, ended_at in tickets if ended_at is None}
        ends = [ended_at or 0 for group, ended_at in tickets if group not in running]
        return max(0, max(ends, default=0) + _DELIVERY_GRACE - time.monotonic()) if ends else 0

    def _watch(self) -> None:
        sleep = SleepBlocker()
        while not self._closed.wait(self._watch_seconds):
            self._clock.tick()
            status = self.status()
            if not status.healthy and not self._closed.is_set():
                # A call into MLX cannot be interrupted, but its clients need not wait for it.
                self._fail_open(f"a model step has been stuck for over {self._step_timeout:g} s")
            sleep.set(bool(self._open))
            if status.budget_bytes != self._budget.total_bytes:
                self._mail.put(methodcaller("fit_budget"))
            if status.checkpoints and (pressure := memory_pressure()) > MemoryPressure.NORMAL:
                spare_latest = pressure < MemoryPressure.CRITICAL
                self._mail.put(methodcaller("give_up_memory", spare_latest))
        sleep.set(False)

    def _fail_open(self, reason: str) -> None:
        with self._lock:
            tickets, self._open = self._open, set()
        for ticket in tickets:
            ticket.sequence.cancel_requested = True
            ticket.listener.fail(EngineError(reason))
