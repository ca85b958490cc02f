"""A decode step's counts with a Mac's settings. docs/performance.md explains them.

The meter patches MLX for good, so it always runs in another process.
"""

import json
import subprocess
import sys

import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the meter stands in for Metal")

DEFAULT = "qwen3_5"
STREAMS = (1, 4, 16)
TARGETS = {"stock": (1.0, 1.1, 1.5), "kernels": (0.6, 0.7, 1.0)}
"""The default model's launches, as a share of mlx-lm's, for each of STREAMS."""

CEILINGS = {
    "qwen3_5": {"stock": (613, 1221), "kernels": (300, 573)},
    "qwen3": {"stock": (149, 669), "kernels": (100, 373)},
    "gemma3_text": {"stock": (190, 710), "kernels": (141, 414)},
    "qwen3_moe": {"stock": (229, 749), "kernels": (180, 453)},
    "qwen3_next": {"stock": (289, 453), "kernels": (204, 285)},
    "lfm2": {"stock": (137, 279), "kernels": (106, 187)},
}
"""Launches at 1 and 16 streams, with a presence penalty. Lower them when a change saves some."""


def run(pytestconfig, *arguments):
    command = [sys.executable, *arguments]
    done = subprocess.run(command, cwd=pytestconfig.rootpath, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return [json.loads(line) for line in done.stdout.splitlines()]


@pytest.fixture(scope="module")
def table(pytestconfig):
    def measure(flags):
        return run(pytestconfig, "-m", "scripts.step_costs", "--json", "--no-time", *flags.split())

    # The context is past the sliding window.
    rows = measure("--contexts 140 --streams 1 16 --presence-penalty 1.5 --engines stock kernels")
    plain = measure(
        f"--models {DEFAULT} --contexts 20 --engines mlx-lm stock kernels stock-draft kernels-draft"
    )
    return {
        (row["model"], row["engine"], row["streams"], bool(row["presence_penalty"])): row
        for row in rows + plain
    }


@pytest.mark.parametrize("engine", TARGETS)
def test_the_default_model_meets_its_share_of_mlx_lms_launches(table, engine):
    for streams, target in zip(STREAMS, TARGETS[engine], strict=True):
        ours, theirs = (table[DEFAULT, each, streams, False] for each in (engine, "mlx-lm"))
        assert 0 < ours["launches"] <= target * theirs["launches"]


@pytest.mark.parametrize("engine", TARGETS)
@pytest.mark.parametrize("model", CEILINGS)
def test_a_steady_step(table, model, engine):
    one, many = (table[model, engine, streams, True] for streams in (1, 16))
    assert one["weight_reads"] == many["weight_reads"] > 0
    for row, ceiling in zip((one, many), CEILINGS[model][engine], strict=True):
        assert row["launches"] <= ceiling, row["ops"]
        assert (row["kv_buffers_copied"], row["drains"]) == (0, 0)
        assert row["states_written"] in (None, 1)


@pytest.mark.parametrize("engine", TARGETS)
def test_verifying_a_draft_reads_the_weights_once_and_writes_two_states_at_most(table, engine):
    plain, draft = (table[DEFAULT, each, 1, False] for each in (engine, f"{engine}-draft"))
    assert 1 <= draft["states_written"] <= 2
    assert draft["weight_reads"] == plain["weight_reads"]
    assert (draft["kv_buffers_copied"], draft["drains"]) == (0, 1)


KNOWN_STEPS = """
import json
import mlx.core as mx
from scripts.step_costs.meter import Meter, Mode

meter = Meter()
meter.install()
for name_the_buffer, read_at_once in [(False, False), (True, False), (False, True)]:
    buffer, row = mx.zeros((1, 2, 256, 8)), mx.ones((1, 2, 1, 8))
    mx.eval(buffer, row)
    with meter.running(Mode.COUNT):
        earlier = None
        for position in range(3):
            before = meter.reading()
            buffer[:, :, position : position + 1] = row
            token = mx.fast.rms_norm(buffer[..., :4], None, 1e-6).sum()
            mx.async_eval(token, buffer if name_the_buffer else [])
            if read_at_once or earlier is not None:
                (token if read_at_once else earlier).item()
            earlier = token
        print(json.dumps(meter.reading() - before))
"""


def test_the_meter_sees_copies_and_drains(pytestconfig):
    keys = ("launches", "implicit_copies", "kv_buffers_copied", "drains")
    steps = run(pytestconfig, "-c", KNOWN_STEPS)
    # A write, a copy of the strided slice, the norm and the sum make four launches.
    assert [[step.get(key, 0) for key in keys] for step in steps] == [
        [4, 1, 0, 0],
        [5, 2, 1, 0],
        [4, 1, 0, 1],
    ]
