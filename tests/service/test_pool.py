"""Which models are loaded and unloaded, and when. The loader here only keeps a record."""

import queue
import threading
import time
from pathlib import Path

import pytest

from ds4.engine.status import Status
from ds4.errors import EngineError, ModelError
from ds4.model.library.local_model import LocalModel
from ds4.service.models import pool as pool_module
from ds4.service.models.eviction import Demand, fit_together
from ds4.service.models.pool import Pool
from ds4.service.service import Service
from tests.server.deployment import wait_until


def local(name, weight_bytes=100, kind="chat"):
    facts = {"modified": 0, "architecture": "", "context": None, "quantization": None}
    return LocalModel(
        name=name, path=Path(name), kind=kind, weight_bytes=weight_bytes, parameters=0, **facts
    )


A, B, C = map(local, "abc")
SMALL = local("small", 4, "embedding")
ROOM_FOR_ONE, ROOM_FOR_TWO = 200, 320


class Stand(Service):
    def __init__(self, model, record):
        self.model, self.record, self.info, self.live_bytes = model, record, None, 0

    def status(self):
        weights = self.model.weight_bytes
        return Status(weight_bytes=weights, live_bytes=self.live_bytes, forwarded_tokens=7)

    def fit_budget(self):
        pass

    def close(self):
        self.record.append(f"close {self.model.name}")


class Recorder:
    def __init__(self):
        self.record, self.faults = [], {}
        self.may_load = threading.Event()
        self.may_load.set()

    def check(self, model):
        if error := self.faults.get(("check", model)):
            raise error

    def load(self, model):
        self.record.append(f"+{model.name}")
        self.may_load.wait()
        if error := self.faults.get(("load", model)):
            raise error
        return Stand(model, self.record)

    def unload(self, model, loaded):
        self.record.append(f"-{model.name}")

    def collect(self):
        pass


@pytest.fixture
def loader():
    return Recorder()


@pytest.fixture
def new_pool(loader, monkeypatch):
    monkeypatch.setattr(pool_module, "_TICK_SECONDS", 0.01)
    pools = []

    def new(*arguments):
        pools.append(Pool(*arguments))
        pools[-1].start(loader)
        return pools[-1]

    yield new
    loader.may_load.set()
    for pool in pools:
        pool.close()


def hold(pool, model, keep_seconds=None):
    lease = pool.acquire(model, keep_seconds)
    lease.ready.result(timeout=60)
    return lease


def use(pool, *models):
    for model in models:
        hold(pool, model).release()


def settle(pool):
    """Returns once the pool's thread has twice found nothing to do."""
    looks, next_job = queue.SimpleQueue(), pool._next_job
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pool, "_next_job", lambda: next_job() or looks.put(None))
        looks.get(timeout=60)
        looks.get(timeout=60)


def test_requests_that_come_together_load_a_model_once(new_pool, loader):
    pool = new_pool(ROOM_FOR_ONE)
    loader.may_load.clear()
    leases = [pool.acquire(A) for _ in range(4)]
    wait_until(lambda: loader.record)
    leases.append(pool.acquire(A))
    assert pool.status().waiting == 5
    loader.may_load.set()
    assert len({lease.ready.result(timeout=60) for lease in leases}) == 1
    assert loader.record == ["+a"]


def test_the_least_recently_used_model_is_freed_before_the_next_loads(new_pool, loader):
    use(new_pool(ROOM_FOR_TWO), A, B, A, C)
    assert loader.record == ["+a", "+b", "-b", "+c"]


def test_an_idle_model_goes_before_a_busy_one_that_was_used_earlier(new_pool, loader):
    pool = new_pool(ROOM_FOR_TWO)
    hold(pool, A)
    use(pool, B, C)
    assert loader.record == ["+a", "+b", "-b", "+c"]


def test_an_encoder_stays_while_chat_models_are_swapped(new_pool, loader):
    use(new_pool(ROOM_FOR_ONE), SMALL, A, B, A)
    assert loader.record == ["+small", "+a", "-a", "+b", "-b", "+a"]


def test_an_encoder_fits_beside_a_model_that_nearly_fills_the_budget():
    assert fit_together([Demand("large", 800, True), Demand("small", 20, False)], 1000)


def test_a_loading_or_busy_model_is_not_evicted(new_pool, loader):
    pool = new_pool(ROOM_FOR_ONE)
    loader.may_load.clear()
    first, second = pool.acquire(A), pool.acquire(B)
    loader.may_load.set()
    first.ready.result(timeout=60)
    settle(pool)
    assert (loader.record, second.ready.done()) == (["+a"], False)
    first.release()
    second.ready.result(timeout=60)
    assert loader.record == ["+a", "-a", "+b"]


def test_later_requests_for_a_loaded_model_cannot_starve_one_that_waits(new_pool, loader):
    pool = new_pool(ROOM_FOR_ONE)
    running, waiting = hold(pool, A), pool.acquire(B)
    settle(pool)
    later = pool.acquire(A)
    running.release()
    waiting.ready.result(timeout=60)
    assert not later.ready.done()
    waiting.release()
    later.ready.result(timeout=60)
    assert loader.record == ["+a", "-a", "+b", "-b", "+a"]


def test_of_two_busy_models_the_one_that_is_draining_stays_chosen(new_pool, loader):
    pool = new_pool(ROOM_FOR_TWO)
    first, second = hold(pool, A), hold(pool, A)
    hold(pool, B)
    waiting = pool.acquire(C)
    settle(pool)
    first.release()  # This makes it the most recently used.
    settle(pool)
    assert not pool.acquire(A).ready.done()
    assert pool.acquire(B).ready.done()
    second.release()
    waiting.ready.result(timeout=60)


def test_a_request_that_leaves_stops_holding_others_up(new_pool, loader):
    pool = new_pool(ROOM_FOR_ONE)
    hold(pool, A)
    waiting = pool.acquire(B)
    settle(pool)
    later = pool.acquire(A)
    waiting.release()
    later.ready.result(timeout=60)
    assert loader.record == ["+a"]


def test_a_model_that_takes_nothing_from_a_waiting_one_does_not_queue_behind_it(new_pool, loader):
    pool = new_pool(ROOM_FOR_ONE)
    hold(pool, A)
    pool.acquire(B)
    use(pool, SMALL)
    assert loader.record == ["+a", "+small"]


def test_a_request_that_outgrows_its_part_unloads_an_idle_model(new_pool, loader):
    pool = new_pool(ROOM_FOR_TWO)
    use(pool, B)
    hold(pool, A).ready.result().live_bytes = 100
    wait_until(lambda: loader.record == ["+b", "+a", "-b"])


def test_an_idle_model_is_unloaded_unless_it_is_exempt_or_busy(new_pool, loader):
    pool = new_pool(1000, {"a"}, 0.02)
    use(pool, A)
    busy = hold(pool, B)
    use(pool, C)
    wait_until(lambda: "-c" in loader.record)
    time.sleep(0.03)
    settle(pool)
    assert loader.record == ["+a", "+b", "+c", "-c"]
    busy.release()
    wait_until(lambda: "-b" in loader.record)


def test_a_requests_idle_time_holds_until_the_model_is_unloaded(new_pool, loader):
    pool = new_pool(1000, {"a"}, 0)
    hold(pool, B, 600).release()
    use(pool, B)
    hold(pool, A, 0).release()
    settle(pool)
    use(pool, A)
    settle(pool)
    assert loader.record == ["+b", "+a", "-a", "+a"]


def test_a_model_found_broken_evicts_nothing(new_pool, loader):
    pool = new_pool(ROOM_FOR_ONE)
    use(pool, A)
    loader.faults["check", B] = ModelError("a shard is missing")
    with pytest.raises(ModelError, match="cannot load b: a shard is missing"):
        use(pool, B)
    assert loader.record == ["+a"]
    loader.faults.clear()
    use(pool, B)


def test_retries_of_a_failed_load_evict_nothing_until_the_files_change(new_pool, loader):
    pool = new_pool(ROOM_FOR_ONE)
    loader.faults["load", B] = KeyError("private")
    for _ in range(3):
        use(pool, A)
        with pytest.raises(ModelError, match=r"^cannot load b: KeyError; see the server's log$"):
            use(pool, B)
    assert loader.record == ["+a", "-a", "+b", "+a"]
    use(pool, local("b", 101))


def test_counts_of_tokens_outlast_a_model(new_pool):
    pool = new_pool(ROOM_FOR_ONE)
    use(pool, A, B, A)
    status = pool.status()
    assert (status.forwarded_tokens, status.weight_bytes, status.budget_bytes) == (21, 100, 200)


def test_closing_fails_waiting_requests_and_does_not_wait_for_a_load(new_pool, loader):
    pool = new_pool(1000)
    use(pool, A, B)
    loader.may_load.clear()
    waiting = pool.acquire(C)
    wait_until(lambda: "+c" in loader.record)
    pool.close()
    assert pool.is_loading
    assert loader.record[3:] == ["close a", "close b"]
    with pytest.raises(EngineError, match="shutting down"):
        waiting.ready.result(timeout=0)
    loader.may_load.set()
    wait_until(lambda: "close c" in loader.record)
