"""Models share the process's budget, and only what stays is wired."""

import time
import weakref

import mlx.core as mx
import pytest

from ds4.errors import ModelError
from ds4.model import device, memory
from ds4.model.memory import MB
from ds4.service.startup import start
from ds4.settings import Settings
from tests.support.driving import PATIENCE, WIDE, text

PAGE = 16 << 10


@pytest.fixture
def machine_of_40_mb(monkeypatch):
    monkeypatch.setattr(memory, "_allowances", {})
    monkeypatch.setattr(device, "usable_memory", lambda: 40 * MB)


def budget_bytes(driver):
    return driver.idle_status().budget_bytes


@pytest.mark.usefixtures("machine_of_40_mb")
class TestSharing:
    def test_a_second_model_draws_on_the_budget_and_gives_its_part_back(self, drive):
        first = drive(config=WIDE)
        assert budget_bytes(first) == 40 * MB
        second = drive(config=WIDE)
        assert [budget_bytes(first), budget_bytes(second)] == pytest.approx([20 * MB] * 2, abs=1)
        assert second.profile.context == first.profile.context
        for driver in (first, second):
            driver.assert_cold(driver.run(text(20)))
        second.close()
        assert budget_bytes(first) == 40 * MB

    def test_an_idle_model_gives_up_checkpoints_for_a_newcomer(self, drive):
        first = drive(config=WIDE)
        for seed in range(4):
            first.run(text(20, seed), 1)
        before = first.idle_status().checkpoint_bytes
        drive(memory_mb=38)
        deadline = time.monotonic() + PATIENCE
        while first.engine.status().checkpoint_bytes == before and time.monotonic() < deadline:
            time.sleep(0.02)
        status = first.engine.status()
        assert 0 < status.checkpoint_bytes < status.budget_bytes - status.weight_bytes < before

    def test_a_budget_that_the_user_set_stays_whole(self, drive):
        fixed, flexible = drive(memory_mb=30), drive()
        assert (budget_bytes(fixed), budget_bytes(flexible)) == (30 * MB, 10 * MB)

    def test_a_model_for_which_nothing_is_left_still_answers(self, drive, caplog):
        drive(memory_mb=40)
        late = drive()
        assert "leave no memory" in caplog.text
        with late.paused():
            replies = [late.submit(text(20, seed)) for seed in range(2)]
        late.wait(*replies)
        for reply in replies:
            assert len(reply.ids) == 6
            late.assert_cold(reply)


class Residency:
    """MLX's rule on Metal: a buffer is wired if, counted in whole pages, it fits in the limit."""

    def __init__(self, monkeypatch, sizes):
        self.limit = 0
        self.buffers = dict(enumerate([MB, *sizes]))  # The first is MLX's heap.
        self.wired = set()
        monkeypatch.setattr(device, "_working_set", lambda: 1 << 40)
        monkeypatch.setattr(device, "_padding", [])
        monkeypatch.setattr(mx, "get_active_memory", lambda: sum(self.buffers.values()) - MB)
        monkeypatch.setattr(mx, "set_wired_limit", self.resize)
        monkeypatch.setattr(mx, "array", self.copy)

    def resize(self, limit):
        self.limit, self.wired = limit, set()
        for name in self.buffers:
            self.wire_if_it_fits(name)

    def copy(self, array):
        self.buffers[id(array)] = array.nbytes
        self.wire_if_it_fits(id(array))
        weakref.finalize(array, self.buffers.pop, id(array))
        return array

    def wire_if_it_fits(self, name):
        pages = sum(-(-self.buffers[each] // PAGE) for each in (*self.wired, name))
        if pages * PAGE <= self.limit:
            self.wired.add(name)


@pytest.mark.parametrize("norms", [0, 1, 333])
def test_every_weight_is_wired_and_no_later_buffer(monkeypatch, norms):
    metal = Residency(monkeypatch, [5120] * norms + [12 * MB] * 20 + [300 * MB])
    weights = set(metal.buffers)
    for _ in range(2):
        device.wire_allocated(True)
        assert weights <= metal.wired
    metal.buffers["a cache"] = 1000
    metal.wire_if_it_fits("a cache")
    assert "a cache" not in metal.wired
    device.wire_allocated(False)
    assert (metal.wired, metal.buffers.keys()) == (set(), {*weights, "a cache"})


@pytest.mark.parametrize("wire", [True, False])
def test_an_engine_limits_mlx_and_wires_only_what_it_loaded(drive, monkeypatch, wire):
    wired, limited, pooled = [], [], []
    monkeypatch.setattr(memory, "_allowances", {})
    monkeypatch.setattr(device, "_working_set", lambda: 1 << 40)
    monkeypatch.setattr(mx, "set_wired_limit", wired.append)
    monkeypatch.setattr(mx, "set_memory_limit", limited.append)
    monkeypatch.setattr(mx, "set_cache_limit", pooled.append)
    before = mx.get_active_memory()
    driver = drive(memory_mb=200, wire_memory=wire)
    assert limited == [200 * MB]
    assert 0 < pooled[0] < 50 * MB
    driver.close()
    if wire:
        loaded, closed = wired
        assert driver.profile.weight_bytes + 32 * MB < loaded < before + 34 * MB
        assert closed == 0
    else:
        assert wired == []


def test_a_context_of_one_token_is_not_blamed_on_memory(tiny_model):
    with pytest.raises(ModelError, match="a context of 1 token"):
        start(Settings(model=str(tiny_model().path), kernels="off", context=1))
