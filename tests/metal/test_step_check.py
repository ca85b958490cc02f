"""The kept kernels must be right together, and nowhere slower than stock, on a modelled clock.

The model and its steps are real. Each kernel is played by its reference op, so that a test can
set what the kernel costs and whether it is right.
"""

from collections import Counter

import pytest

from ds4.kernels.metal import calibration, step_check
from ds4.kernels.metal.ops import MetalOps
from ds4.kernels.metal.store import VerdictStore
from ds4.kernels.verdict import Verdict
from ds4.model.forward.runner import Runner
from ds4.model.install_kernels import install_kernels
from ds4.model.warmup import RunnerStep, warmup
from tests.support.reference import load_model

IN_A_STEP = {"add_norm", "attention_prologue", "attend", "sample"}


class Mac(MetalOps):
    """A stock step takes 1 second. A kernel in it adds `costs[kernel](streams)`, or saves 0.1."""

    def __init__(self, costs, faults):
        super().__init__(None, clock=lambda: self.now)
        self.now = 0.0
        self.ran = Counter()
        self._costs, self._faults = costs, faults

    def _runs(self, case):
        if super()._runs(case):
            self.ran[case.kernel] += 1
        return False

    def _spoiled(self, kernel, before, result):
        ran = self.ran[kernel] > before
        return self._faults[kernel](result) if ran and kernel in self._faults else result

    def attend(self, *arguments):
        return self._spoiled("attend", self.ran["attend"], super().attend(*arguments))

    def sample(self, logits, draws):
        tokens = self._spoiled("sample", self.ran["sample"], super().sample(logits, draws))
        self.now += 1 + sum(self._costs.get(name, lambda _: -0.1)(len(draws)) for name in self.ran)
        self.latest, self.ran = set(self.ran), Counter()
        return tokens


class Start:
    def __init__(self, folder, costs, faults):
        self.ops = Mac(costs, faults)
        model = load_model(folder)[0]
        install_kernels(model, self.ops)
        runner = Runner(model, self.ops)
        self._step = RunnerStep(runner)
        *self.kernels, self.verdict = self.ops.calibrate(lambda: warmup(runner), self._step)
        self.seconds = self.ops.now
        self.dropped = {name.split()[0]: why for name, why in self.verdict.dropped.items()}

    def running(self):
        self.ops.ran.clear()
        self._step.sample(next(self._step.logits(4)))
        return self.ops.latest


@pytest.fixture
def start(tiny_model, cache_folder, monkeypatch):
    """Each kernel passes its own check."""
    monkeypatch.setattr(step_check, "_ROUNDS", 1)
    monkeypatch.setattr(
        calibration, "judge", lambda case, *_: Verdict(case.kernel, case.shape, "kept", 2.0)
    )

    def run(costs=None, faults=None, architecture="qwen3"):
        return Start(tiny_model(architecture, script=None).path, costs or {}, faults or {})

    return run


def test_a_faster_set_is_kept_with_its_least_ratio(start, caplog):
    caplog.set_level("INFO", "ds4")
    mac = start()
    # A lone stream does not use `attend`, so it gains least.
    assert (mac.verdict.outcome, mac.verdict.ratio) == ("kept", pytest.approx(1 / 0.7))
    assert mac.running() == IN_A_STEP
    assert "decode step on Metal kernels is kept, at 1.43 times" in caplog.text


@pytest.mark.parametrize(
    ("kernel", "slow_at"), [("add_norm", 1), ("attend", 4), ("sample", 16), ("add_norm", 16)]
)
def test_a_kernel_that_slows_any_batch_size_is_dropped_alone(start, caplog, kernel, slow_at):
    caplog.set_level("INFO", "ds4")
    mac = start({kernel: lambda streams: 0.305 if streams == slow_at else -0.1})
    assert mac.dropped == {kernel: "slower"}
    assert mac.verdict.outcome == "kept"
    assert mac.verdict.ratio > 1
    assert f"batch of {slow_at}" in mac.verdict.detail
    assert mac.running() == IN_A_STEP - {kernel}
    assert "slower in that step" in caplog.text


def test_if_every_kernel_slows_the_step_only_the_checkpoint_copies_stay(start):
    mac = start(dict.fromkeys(IN_A_STEP, lambda _: 0.001))
    assert mac.verdict.outcome == "slower"
    assert mac.running() == set()
    kept = {verdict.kernel for verdict in mac.kernels if verdict.outcome == "kept"}
    assert {"pack", "restore"} <= kept


def refuse(_):
    raise RuntimeError("no such pipeline")


@pytest.mark.parametrize(
    ("kernel", "fault", "outcome"),
    [
        ("attend", lambda out: out[::-1], "wrong"),
        ("attend", lambda out: out * float("nan"), "wrong"),
        ("sample", lambda tokens: tokens + 1, "wrong"),
        ("attend", refuse, "failed"),
    ],
)
def test_a_kernel_that_spoils_the_step_is_dropped_alone(start, caplog, kernel, fault, outcome):
    mac = start(faults={kernel: fault})
    assert mac.dropped == {kernel: outcome}
    assert mac.running() == IN_A_STEP - {kernel}
    assert f"{outcome} in that step" in caplog.text


def test_the_verdict_is_remembered_for_that_model_and_compared_again(start):
    first = start({"attend": lambda _: 1.0})
    later = start()
    assert later.verdict == first.verdict
    assert later.seconds < first.seconds / 4
    assert later.running() == IN_A_STEP - {"attend"}
    assert start(architecture="qwen3_moe").dropped == {}
    assert start(faults={"sample": lambda tokens: tokens + 1}).dropped == {"sample": "wrong"}


def test_a_death_in_the_check_leaves_stock_ops_until_a_recheck(start, caplog):
    store, left_behind = VerdictStore.for_this_machine(), []

    def die(_):
        left_behind.append(store.path.read_text())
        raise SystemExit

    with pytest.raises(SystemExit):
        start({"attend": die})
    store.path.write_text(left_behind[0])
    mac = start()
    assert (mac.verdict.outcome, mac.running()) == ("crashed", set())
    assert "the process died" in caplog.text
    store.forget()
    assert start().running() == IN_A_STEP
