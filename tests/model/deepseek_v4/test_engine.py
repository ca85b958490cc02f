"""V4 in the step loop. It is too slow on a CPU to join every test of the other cache kinds."""

import pytest

from ds4.model.architectures.deepseek_v4.model import Model
from tests.support.drafts import Oracle, assert_partly_accepted, open_gate
from tests.support.driving import text


@pytest.mark.parametrize("kernels", ["off", "auto"])
def test_a_batch_rolls_back_wrong_drafts_in_one_pass(drive, kernels, steps, monkeypatch):
    open_gate(monkeypatch)
    oracle = Oracle([]).install(monkeypatch)
    driver, passes = drive("deepseek_v4", kernels=kernels), []
    plain = driver.run(text(19), 12)
    driver.assert_cold(plain)
    oracle.truths.append(plain.prompt + plain.ids)
    stock = Model.__call__
    monkeypatch.setattr(Model, "__call__", lambda *a, **k: passes.append(1) or stock(*a, **k))
    steps.clear()
    with driver.paused():
        drafted, beside = driver.submit(text(19), 12), driver.submit(text(7, 1), 4)
    driver.wait(drafted, beside)
    assert drafted.logprobs == pytest.approx(plain.logprobs, abs=1e-3)
    assert_partly_accepted(drafted)
    assert len(passes) == len(steps)
    driver.assert_cold(beside)
