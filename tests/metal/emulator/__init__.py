"""Runs the text of `mx.fast.metal_kernel` kernels on x86-64 Linux.

Clang compiles the text against a subset of Metal's library. Each GPU thread is a fiber, and every
access to device, constant and threadgroup memory is checked, so that what is undefined on a GPU
raises KernelError: races, divergent barriers, access out of bounds, outputs never written.

It says nothing of speed, or of whether Apple's compiler accepts the text. It has no atomics,
matrices or packed vectors, and serves one Python thread at a time.
"""

from tests.metal.emulator.compiler import RUNS_HERE, KernelError
from tests.metal.emulator.kernel import Kernel as metal_kernel  # noqa: N813

__all__ = ["RUNS_HERE", "KernelError", "metal_kernel"]
