"""Which kernels run: only those that were right and faster here, now or at an earlier start."""

import json
import signal
import subprocess
import sys
import threading
from pathlib import Path

import mlx.core as mx
import pytest

from ds4.kernels.metal import calibration, check
from ds4.kernels.metal import store as store_module
from ds4.kernels.metal.ops import MetalOps
from ds4.kernels.metal.store import VerdictStore
from ds4.kernels.ops import Ops
from tests.kernels.references import delta_inputs
from tests.metal.backend import Backend, assert_close
from tests.metal.cases import launch_clock

WRONG = "value - recalled", "value + recalled"
NOT_COMPILING = "memory[i] *= fade;", "memory[i] *= undeclared;"


@pytest.fixture(autouse=True)
def _fresh_and_brief(cache_folder, monkeypatch):
    monkeypatch.setattr(check, "_ROUNDS", 1)


def step(ops, heads=2):
    return ops.gated_delta(*delta_inputs(mx.float32, 1, 1, key_heads=1, heads=heads))[0]


class Start:
    """One start of the engine, on a machine where the kernels are `ratio` times as fast."""

    def __init__(self, edit=(), ratio=2.0, clock=None):
        self.backend = Backend(*edit)
        self.ops = MetalOps(self.backend.library, clock=clock or launch_clock(self.backend, ratio))
        self.verdicts = self.ops.calibrate(lambda: step(self.ops))
        self.outcomes = [verdict.outcome for verdict in self.verdicts]
        self.checking_launches = self.backend.launches.total()

    def runs_kernel(self, heads=2):
        before = self.backend.launches.total()
        assert_close(step(self.ops, heads), step(Ops(), heads), mx.float32)
        return self.backend.launches.total() > before


def test_nothing_runs_before_it_is_checked():
    backend = Backend()
    step(MetalOps(backend.library))
    assert not backend.launches


def test_a_right_and_faster_kernel_runs_for_the_checked_shapes_only():
    start = Start(ratio=1.5)
    assert [(verdict.outcome, verdict.ratio) for verdict in start.verdicts] == [("kept", 1.5)] * 2
    assert start.runs_kernel()
    assert not start.runs_kernel(heads=4)


def test_a_kept_kernel_is_compiled_and_compared_at_each_start_but_timed_once():
    first, second = Start(ratio=1.5), Start(ratio=0.1)
    assert second.verdicts == first.verdicts
    assert 0 < second.checking_launches < first.checking_launches
    assert Start(WRONG).outcomes == ["wrong"] * 2


@pytest.mark.parametrize(
    ("options", "outcome", "logged"),
    [
        ({"edit": WRONG}, "wrong", "wrong (off by"),
        ({"edit": NOT_COMPILING}, "failed", "failed ("),
        ({"ratio": 0.5}, "slower", "no faster"),
        ({"ratio": 1.01}, "slower", "no faster"),
    ],
)
def test_a_bad_kernel_gives_way_to_the_reference_for_good(caplog, options, outcome, logged):
    caplog.set_level("INFO", "ds4")
    start = Start(**options)
    assert start.outcomes == [outcome] * 2
    assert not start.runs_kernel()
    assert "Metal kernel gated_delta" in caplog.text
    assert logged in caplog.text

    later = Start()
    assert later.verdicts == start.verdicts
    assert not later.checking_launches
    assert not later.runs_kernel()

    VerdictStore.for_this_machine().forget()
    assert Start().runs_kernel()


def test_the_compilers_message_is_kept():
    assert "undeclared" in Start(NOT_COMPILING).verdicts[0].detail


def test_the_real_clock_gives_a_ratio():
    ops = MetalOps(Backend().library)
    assert [verdict.ratio > 0 for verdict in ops.calibrate(lambda: step(ops))] == [True] * 2


def run_child(script):
    Backend()
    imports = "import os, signal, threading\nfrom tests.metal.test_calibration import Start\n"
    command = [sys.executable, "-c", imports + script]
    return subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True).returncode


def test_a_check_that_kills_the_process_counts_against_that_kernel_alone(caplog):
    script = "Start(clock=lambda: os.kill(os.getpid(), signal.SIGKILL))"
    assert run_child(script) == -signal.SIGKILL

    start = Start()
    assert start.outcomes == ["crashed", "kept"]
    assert not start.runs_kernel()
    assert "the process died" in caplog.text


def test_ctrl_c_while_the_engine_thread_checks_is_no_crash():
    script = """
checking = threading.Event()
def clock():
    checking.set()
    threading.Event().wait()
threading.Thread(target=Start, kwargs={"clock": clock}, daemon=True).start()
checking.wait()
raise KeyboardInterrupt
"""
    assert run_child(script) == -signal.SIGINT
    assert Start().outcomes == ["kept"] * 2


def test_a_death_while_a_kept_kernel_is_compared_again_costs_it_a_full_check(monkeypatch):
    Start(ratio=1.5)
    path, left_behind = VerdictStore.for_this_machine().path, []

    def judge(*_):
        left_behind.append(path.read_text())
        raise SystemExit

    with monkeypatch.context() as patch:
        patch.setattr(calibration, "judge", judge)
        with pytest.raises(SystemExit):
            Start()
    path.write_text(left_behind[0])
    assert [verdict.ratio for verdict in Start(ratio=3).verdicts] == [3, 1.5]


def test_a_second_start_waits_for_a_check_under_way():
    store, entered = VerdictStore.for_this_machine(), threading.Event()

    def enter():
        with store.locked():
            entered.set()

    other = threading.Thread(target=enter)
    with store.locked():
        other.start()
        assert not entered.wait(0.1)
    other.join()
    assert entered.is_set()


@pytest.mark.parametrize(
    ("owner", "name", "replacement"),
    [
        (mx, "device_info", lambda: {"device_name": "Another chip"}),
        (store_module.platform, "platform", lambda: "another OS"),
        (store_module, "version", lambda package: "99"),
        (store_module, "source_hash", lambda: "edited"),
        (store_module, "FORMAT", 2),
    ],
)
def test_verdicts_do_not_carry_over_to_another_setup(monkeypatch, owner, name, replacement):
    Start(WRONG)
    with monkeypatch.context() as patch:
        patch.setattr(owner, name, replacement)
        assert Start().outcomes == ["kept"] * 2
    assert Start().outcomes == ["wrong"] * 2


@pytest.mark.parametrize(
    "damage",
    [
        lambda text: text[:40],
        lambda text: "[]",
        lambda text: text.replace('"wrong"', '"unheard of"'),
        lambda text: json.dumps(json.loads(text) | {"format": 2}),
    ],
)
def test_a_damaged_file_means_checking_again(damage):
    Start(WRONG)
    path = VerdictStore.for_this_machine().path
    path.write_text(damage(path.read_text()))
    assert Start().outcomes == ["kept"] * 2


def test_with_nowhere_to_store_verdicts_stock_ops_run(cache_folder, caplog):
    cache_folder.write_text("a file, not a folder")
    start = Start()
    assert not start.checking_launches
    assert not start.runs_kernel()
    assert "cannot be stored" in caplog.text
