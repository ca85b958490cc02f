"""The loaded models. One thread loads and unloads them, so no two loads ever overlap."""

import logging
import math
import threading
import time
from collections.abc import Callable, Collection
from concurrent.futures import Future
from dataclasses import replace
from functools import partial
from typing import Protocol

from ds4.engine.status import Status
from ds4.errors import Ds4Error, EngineError, ModelError
from ds4.model.library.local_model import LocalModel
from ds4.service.models.eviction import choose_victims, fit_together
from ds4.service.models.slot import Loaded, Slot, State, combine, lasting, status_of
from ds4.service.service import Service

log = logging.getLogger(__name__)

_TICK_SECONDS = 1.0
_RETRY_SECONDS = 30.0
"""How long a failed load is remembered, so that a client's retries evict nothing."""


class Loader(Protocol):
    """Its methods block, and are called on the pool's thread."""

    def check(self, model: LocalModel) -> None:
        """Raises for all that can be found wrong without using memory."""

    def load(self, model: LocalModel) -> Loaded: ...

    def unload(self, model: LocalModel, loaded: Loaded) -> None:
        """Returns once its checkpoints are on disk and its weights are freed."""

    def collect(self) -> None:
        """Frees what is left of a model that nothing refers to any more."""


class Lease:
    """One request's hold on a model, which stays loaded from `ready` until `release`."""

    def __init__(self, slot: Slot, keep_seconds: float | None, pool: "Pool") -> None:
        self.slot = slot
        self.keep_seconds = keep_seconds
        self.ready: Future[Loaded] = Future()
        self.ready.set_running_or_notify_cancel()  # Only `release` withdraws it.
        self._pool = pool

    def release(self) -> None:
        """Call it after closing the request's handle, or to stop waiting. It may be repeated."""
        self._pool.release(self)


class Pool:
    """Safe to use from any thread. No method but `close` blocks."""

    def __init__(
        self, budget_bytes: int, exempt: Collection[str] = (), idle_seconds: float = math.inf
    ) -> None:
        """Unless a request says otherwise, a model that is not `exempt` stays `idle_seconds`."""
        self.budget_bytes = budget_bytes
        self._exempt = exempt
        self._idle_seconds = idle_seconds
        self._past = Status()
        self._slots: dict[str, Slot] = {}
        self._waiting: list[Lease] = []
        self._changed = threading.Condition()
        self._closed = False

    def start(self, loader: Loader) -> None:
        """Until this is called, the pool only lends out what it has adopted."""
        self._loader = loader
        threading.Thread(target=self._main, name="ds4-models", daemon=True).start()

    def status(self) -> Status:
        with self._changed:
            statuses = [self._past, Status(waiting=len(self._waiting))]
            for slot in self._slots.values():
                if slot.loaded:
                    status = status_of(slot.loaded)
                    # An engine that is closing calls itself unhealthy.
                    is_healthy = status.healthy or slot.state == "unloading"
                    statuses.append(replace(status, healthy=is_healthy))
        return replace(combine(statuses), budget_bytes=self.budget_bytes)

    @property
    def is_loading(self) -> bool:
        with self._changed:
            return bool(self._in_state("loading"))

    def is_awaited(self, slot: Slot) -> bool:
        """Whether it is being loaded, or waits its turn to be."""
        with self._changed:
            is_wanted = any(lease.slot is slot for lease in self._waiting)
            return slot.state == "loading" or (is_wanted and slot.state != "loaded")

    def slots(self) -> dict[str, Slot]:
        return self._slots.copy()

    def adopt(self, model: LocalModel, loaded: Loaded) -> None:
        """Takes over a model that is already loaded."""
        with self._changed:
            self._set_loaded(self._slots.setdefault(model.name, Slot(model)), loaded)

    def acquire(self, model: LocalModel, keep_seconds: float | None = None) -> Lease:
        """`keep_seconds` replaces how long the model stays once idle, until it is unloaded."""
        with self._changed:
            slot = self._slots.setdefault(model.name, Slot(model))
            if slot.state == "unloaded" and slot.model != model:  # Its files have changed.
                slot.model, slot.info, slot.weight_bytes, slot.failure = model, None, None, None
            lease = Lease(slot, keep_seconds, self)
            if self._closed:
                lease.ready.set_exception(EngineError("the server is shutting down"))
            elif slot.failure and time.monotonic() < slot.failure[0]:
                lease.ready.set_exception(ModelError(slot.failure[1]))
            else:
                self._waiting.append(lease)
                self._grant()
                if self._waiting:
                    self._changed.notify()
            return lease

    def release(self, lease: Lease) -> None:
        slot = lease.slot
        with self._changed:
            if lease in self._waiting:
                self._waiting.remove(lease)
                self._changed.notify()
            elif lease in slot.leases:
                slot.leases.remove(lease)
                slot.used_at = time.monotonic()
                if self._waiting or slot.keep_seconds < _TICK_SECONDS:
                    self._changed.notify()

    def expire(self, name: str) -> None:
        """Unloads the model as soon as it is idle."""
        with self._changed:
            if slot := self._slots.get(name):
                slot.keep_seconds = 0
                self._changed.notify()

    def close(self) -> None:
        """Fails the requests that wait, and closes every model. A load under way goes on."""
        with self._changed:
            self._closed = True
            self._fail(self._waiting, EngineError, "the server is shutting down")
            self._changed.notify_all()
            self._changed.wait_for(lambda: not self._in_state("unloading"))
            loaded = [slot.loaded for slot in self._in_state("loaded") if slot.loaded]
        for each in loaded:
            each.close()

    def _main(self) -> None:
        while True:
            with self._changed:
                while not (job := self._next_job()):
                    if self._closed:
                        return
                    if not self._changed.wait(_TICK_SECONDS) and len(self._slots) > 1:
                        self._share_limits()
            job()

    def _next_job(self) -> Callable[[], None] | None:
        """Decides under the lock. The job is run without it."""
        if self._closed:
            return None
        loaded = self._in_state("loaded")
        # A victim that is still busy stays the first choice, or it might never be left to drain.
        loaded.sort(key=lambda slot: (bool(slot.leases), not slot.is_victim, slot.used_at))
        wanted = [lease.slot for lease in self._waiting if lease.slot.state == "unloaded"]
        if unchecked := next((slot for slot in wanted if not slot.is_checked), None):
            return partial(self._check, unchecked)
        victims = self._victims(wanted[:1], loaded) if wanted else []
        for slot in loaded:
            slot.is_victim = slot in victims
        self._grant()
        if wanted and not victims:
            return self._begin_load(wanted[0])
        if victims and not any(slot.leases for slot in victims):
            return self._begin_unload(victims[0], f"to make room for {wanted[0].model.name}")
        survivors = [slot for slot in loaded if slot not in victims]
        for slot in wanted[1:]:
            # A later request need not wait behind the first if it takes nothing from it.
            if self._fit([*loaded, slot]) and self._fit([*survivors, wanted[0], slot]):
                return self._begin_load(slot)
        return self._shed(loaded)

    def _shed(self, loaded: list[Slot]) -> Callable[[], None] | None:
        idle = [slot for slot in loaded if not slot.leases]
        for slot in idle:
            if slot.idle_seconds_left <= 0:
                return self._begin_unload(slot, "as its idle time is over")
        # A long request may outgrow its model's part, and weights may be larger than their files.
        if crowding := self._victims([slot for slot in loaded if slot.leases], idle):
            return self._begin_unload(crowding[0], "as the other models need its memory")
        return None

    def _victims(self, staying: list[Slot], candidates: list[Slot]) -> list[Slot]:
        kept, others = ([slot.demand for slot in slots] for slots in (staying, candidates))
        return [self._slots[each.name] for each in choose_victims(kept, others, self.budget_bytes)]

    def _fit(self, slots: list[Slot]) -> bool:
        return fit_together([slot.demand for slot in slots], self.budget_bytes)

    def _grant(self) -> None:
        for lease in self._waiting.copy():
            if (slot := lease.slot).state == "loaded" and slot.loaded and not slot.is_victim:
                self._waiting.remove(lease)
                slot.leases.add(lease)
                slot.used_at = time.monotonic()
                if lease.keep_seconds is not None:
                    slot.keep_seconds = lease.keep_seconds
                lease.ready.set_result(slot.loaded)

    def _check(self, slot: Slot) -> None:
        try:
            self._loader.check(slot.model)
        except Exception as error:
            self._refuse(slot, error, retry_seconds=0)
        else:
            slot.is_checked = True

    def _begin_load(self, slot: Slot) -> Callable[[], None]:
        slot.state = "loading"
        return partial(self._load, slot)

    def _load(self, slot: Slot) -> None:
        try:
            loaded = self._loader.load(slot.model)
        except BaseException as error:  # A panic in a tokenizer's Rust is no Exception.
            self._refuse(slot, error, _RETRY_SECONDS)
        else:
            with self._changed:
                if not self._closed:
                    self._set_loaded(slot, loaded)
                    return
            loaded.close()
            slot.state = "unloaded"
        self._loader.collect()

    def _set_loaded(self, slot: Slot, loaded: Loaded) -> None:
        slot.state, slot.loaded, slot.is_victim, slot.is_checked = "loaded", loaded, False, False
        slot.weight_bytes = status_of(loaded).weight_bytes
        slot.info = loaded.info if isinstance(loaded, Service) else None
        slot.keep_seconds = math.inf if slot.model.name in self._exempt else self._idle_seconds
        slot.used_at = time.monotonic()
        self._grant()

    def _refuse(self, slot: Slot, error: BaseException, retry_seconds: float) -> None:
        is_expected = isinstance(error, Ds4Error)
        cause = error if is_expected else f"{type(error).__name__}; see the server's log"
        message = f"cannot load {slot.model.name}: {cause}"
        log.error("%s", message, exc_info=None if is_expected else error)
        with self._changed:
            slot.state, slot.is_checked = "unloaded", False
            slot.failure = time.monotonic() + retry_seconds, message
            self._fail([each for each in self._waiting if each.slot is slot], ModelError, message)

    def _fail(self, leases: list[Lease], kind: type[Ds4Error], message: str) -> None:
        """Each gets a new error. The cause's traceback would keep half a model in memory."""
        for lease in leases.copy():
            self._waiting.remove(lease)
            lease.ready.set_exception(kind(message))

    def _begin_unload(self, slot: Slot, reason: str) -> Callable[[], None]:
        slot.state = "unloading"
        return partial(self._unload, slot, reason)

    def _unload(self, slot: Slot, reason: str) -> None:
        assert slot.loaded is not None
        log.info("Unloading %s, %s", slot.model.name, reason)
        try:
            self._loader.unload(slot.model, slot.loaded)
        except Exception:
            log.exception("Could not unload %s cleanly", slot.model.name)
        with self._changed:
            self._past = combine([self._past, lasting(status_of(slot.loaded))])
            slot.state, slot.loaded = "unloaded", None
            self._changed.notify_all()
        self._loader.collect()

    def _share_limits(self) -> None:
        for slot in self._in_state("loaded"):
            if isinstance(slot.loaded, Service):
                slot.loaded.fit_budget()

    def _in_state(self, state: State) -> list[Slot]:
        return [slot for slot in self._slots.values() if slot.state == state]
