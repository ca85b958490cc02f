"""The ops under test: the reference ops, and the CPU kernels for each instruction set here."""

from functools import cache

import mlx.core as mx
import pytest

from ds4.kernels.cpu.machine import AVX2, AVX512, instruction_sets
from ds4.kernels.cpu.ops import CpuOps
from ds4.kernels.ops import Ops

INSTRUCTION_SETS = {"avx2": AVX2, "avx512": AVX512}
PRESENT = [name for name, isa in INSTRUCTION_SETS.items() if isa in instruction_sets()]

needs_avx2 = pytest.mark.cpu_kernels
"""On a machine without the CPU kernels, conftest.py leaves these tests out."""
each_cpu = pytest.mark.parametrize("backend", PRESENT) if PRESENT else needs_avx2
each_backend = pytest.mark.parametrize("backend", ["plain", *PRESENT])
each_dtype = pytest.mark.parametrize("dtype", [mx.bfloat16, mx.float16, mx.float32], ids=str)


@cache
def ops_for(backend, threads=3):
    return Ops() if backend == "plain" else CpuOps(INSTRUCTION_SETS[backend], threads)


def tolerance(backend, dtype):
    """The kernels round once. Stock ops round at each step, and some sum in the model's type."""
    if backend == "plain":
        return {mx.bfloat16: 0.06, mx.float16: 0.01, mx.float32: 2e-5}[dtype]
    return {mx.bfloat16: 0.0045, mx.float16: 0.0007, mx.float32: 2e-5}[dtype]
