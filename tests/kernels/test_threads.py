import gc
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import mlx.core as mx

from ds4.kernels.cpu.machine import instruction_sets
from ds4.kernels.cpu.ops import CpuOps
from tests.kernels.backends import needs_avx2
from tests.kernels.references import Maker

pytestmark = needs_avx2


def workers():
    found = set()
    for task in Path("/proc/self/task").iterdir():
        try:
            if (task / "comm").read_text() == "ds4-kernels\n":
                found.add(task)
        except OSError:
            continue
    return found


def eventually(condition):
    for _ in range(1000):
        if condition():
            return True
        time.sleep(0.01)
    return False


def chain(ops):
    make = Maker(mx.bfloat16)
    layer, norm = ops.linear(make.matrix(256, 256, 4)), ops.rms_norm(make.norm(256))
    x = make.noise(5, 256)
    for _ in range(300):
        x = norm(layer(x))
    return x.tolist()


def test_idle_workers_sleep_and_end_with_their_ops():
    others = workers()
    ops = CpuOps(instruction_sets()[0], 4)
    own = workers() - others
    assert len(own) == 3
    chain(ops)
    assert eventually(lambda: all("(sleeping)" in (task / "status").read_text() for task in own))
    del ops
    gc.collect()
    mx.synchronize()
    assert eventually(lambda: not own & workers())


def test_more_threads_than_cores_and_several_callers():
    expected = chain(CpuOps(instruction_sets()[0], 1))
    crowded = CpuOps(instruction_sets()[0], 16)

    def call(_):
        try:
            return chain(crowded)
        finally:
            mx.clear_streams()

    with ThreadPoolExecutor(3) as callers:
        assert list(callers.map(call, range(3))) == [expected] * 3
