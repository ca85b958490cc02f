"""A small case for each kernel, and a clock that counts launches instead of seconds."""

import mlx.core as mx

from ds4.kernels.metal.attend_case import AttendCase
from ds4.kernels.metal.delta_case import DeltaCase
from ds4.kernels.metal.layer_cases import AddNormCase, PrologueCase
from ds4.kernels.metal.rows_case import RowsCase
from ds4.kernels.metal.sample_case import SampleCase
from ds4.metal.layers import HeadLayout

ATTEND = AttendCase(mx.bfloat16, heads=2, kv_heads=1, size=64, sinks=mx.bfloat16)
DELTA = DeltaCase(mx.bfloat16, 2, 32, 4, 8, 4, (mx.bfloat16, mx.float32) * 2, decodes=False)
PACK, RESTORE, PACK_8BIT, RESTORE_8BIT = RowsCase(mx.float16, "pack", 2, 64, 32).family()
SAMPLE = SampleCase(mx.bfloat16, vocabulary=1001, sorts=True)
ADD_NORM = AddNormCase(mx.bfloat16, width=1100)
PROLOGUE = PrologueCase(mx.bfloat16, HeadLayout(2, 1, 64, 16, False, True, True), width=384)
EVERY_CASE = [
    case for first in (ATTEND, ADD_NORM, PROLOGUE, DELTA, PACK, SAMPLE) for case in first.family()
]


def launch_clock(backend, ratio):
    """A timed run takes 1 second if it launches a kernel, and `ratio` seconds if it does not."""
    now = seen = 0

    def clock():
        nonlocal now, seen
        now += 1 if backend.launches.total() > seen else ratio
        seen = backend.launches.total()
        return now

    return clock
