"""The ops under test: the plain twins, and the CPU kernels for each instruction set."""

from functools import cache

import mlx.core as mx
import pytest

from ds4.kernels.cpu.machine import AVX2, AVX512, instruction_sets
from ds4.kernels.cpu.ops import CpuOps
from ds4.kernels.ops import Ops

needs_avx2 = pytest.mark.skipif(not instruction_sets(), reason="needs Linux with AVX2")

each_cpu = pytest.mark.parametrize("backend", ["avx2", "avx512"])
each_backend = pytest.mark.parametrize("backend", ["plain", "avx2", "avx512"])
each_dtype = pytest.mark.parametrize("dtype", [mx.bfloat16, mx.float16, mx.float32], ids=str)


@cache
def ops_for(backend, threads=3):
    if backend == "plain":
        return Ops()
    isa = {"avx2": AVX2, "avx512": AVX512}[backend]
    if isa not in instruction_sets():
        pytest.skip(f"this machine is not Linux with {isa.label}")
    return CpuOps(isa, threads)


def tolerance(backend, dtype):
    """The kernels round once. Stock ops round at each step, and some sum in the model's type."""
    if backend == "plain":
        return {mx.bfloat16: 0.06, mx.float16: 0.01, mx.float32: 2e-5}[dtype]
    return {mx.bfloat16: 0.0045, mx.float16: 0.0007, mx.float32: 2e-5}[dtype]
