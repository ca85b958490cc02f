"""A laptop sleeps, and runs short of memory."""

import os
import sys
import threading
import time
from types import SimpleNamespace

import psutil
import pytest

from ds4.engine import engine, watchdog
from ds4.model.forward.runner import Runner
from tests.support.driving import PATIENCE, WIDE, text


@pytest.fixture(autouse=True)
def _watch_often(monkeypatch):
    monkeypatch.setattr(engine, "_WATCH_SECONDS", 0.01)


def eventually(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_a_step_that_the_machine_slept_through_is_not_stuck(drive, monkeypatch):
    slept, ticks, healthy = [0], threading.Semaphore(0), []
    clock = SimpleNamespace(monotonic=lambda: time.monotonic() + slept[0])
    monkeypatch.setattr(watchdog, "time", clock)
    monkeypatch.setattr(engine, "time", clock)
    driver, forward, tick = drive(), Runner.forward, watchdog.AwakeClock.tick

    def sleep_for_an_hour(*arguments):
        slept[0] += 3600
        healthy.append(driver.engine.status().healthy)
        monkeypatch.setattr(watchdog.AwakeClock, "tick", lambda own: (tick(own), ticks.release()))
        for _ in range(3):
            assert ticks.acquire(timeout=PATIENCE)
        return forward(*arguments)

    monkeypatch.setattr(Runner, "forward", sleep_for_an_hour)
    assert len(driver.run(text(9), 2).tokens) == 2
    assert healthy == [True, True]


def test_idle_sleep_is_held_off_only_while_a_request_is_open(drive, tmp_path, monkeypatch):
    program, calls = tmp_path / "caffeinate", tmp_path / "calls"
    program.write_text(f'#!/bin/sh\necho $$ "$@" >> {calls}\nexec sleep {PATIENCE}\n')
    program.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    driver = drive()
    reply = driver.submit(text(9))
    eventually(lambda: calls.exists() and calls.read_text().endswith("\n"))
    pid, *arguments = calls.read_text().split()
    assert arguments == ["-i", "-w", str(os.getpid())]
    assert psutil.pid_exists(int(pid))
    driver.wait(reply)
    eventually(lambda: not psutil.pid_exists(int(pid)))


@pytest.mark.skipif(sys.platform == "darwin", reason="macOS reports the pressure itself")
def test_checkpoints_are_given_up_as_the_system_runs_short_of_memory(drive, monkeypatch):
    driver = drive(config=WIDE)
    for seed in range(4):
        driver.run(text(60, seed), 1)
    assert driver.idle_status().checkpoints == 4

    memory = SimpleNamespace(total=100, available=5)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: memory)
    eventually(lambda: driver.engine.status().checkpoints == 1)
    assert driver.run(text(60, 3), 1).resume.cached == 59
    memory.available = 1
    eventually(lambda: driver.idle_status().checkpoint_bytes == 0)
    driver.assert_cold(driver.run(text(60, 3)))
