"""What runs the kernels in these tests: real Metal on a Mac, and the emulator elsewhere."""

from collections import Counter

import mlx.core as mx
import numpy as np
import pytest

from ds4.kernels.metal.ops import UncheckedMetalOps
from ds4.metal.library import Library
from tests.metal import emulator

FLOATS = [mx.float32, mx.float16, mx.bfloat16]
ROUNDING = {mx.float32: 2e-5, mx.float16: 1e-3, mx.bfloat16: 8e-3}


def require_emulator():
    if not emulator.RUNS_HERE:
        pytest.skip("the Metal emulator runs only on x86-64 Linux")


def builder():
    if mx.metal.is_available():
        return mx.fast.metal_kernel
    require_emulator()
    return emulator.metal_kernel


class Backend:
    """Builds kernels, counts their launches, and can replace `old` with `new` in their text."""

    def __init__(self, old="", new=""):
        self.launches = Counter()
        self.variants = set()
        """What MLX would compile: it names a kernel by these same things."""
        self.edits = 0
        self.library = Library(self.build)
        self._build = builder()
        self._old, self._new = old, new

    def build(self, *, name, header, source, **rest):
        if self._old:
            self.edits += (header + source).count(self._old)
            header, source = (text.replace(self._old, self._new) for text in (header, source))
        kernel = self._build(name=name, header=header, source=source, **rest)

        def launch(**arguments):
            self.launches[name.removeprefix("ds4_").rpartition("_")[0]] += 1
            inputs = [(x.dtype, x.size < 8) for x in arguments["inputs"]]
            self.variants.add((name, *arguments["template"], *inputs))
            return kernel(**arguments)

        return launch


class Unchecked(UncheckedMetalOps):
    """Runs every kernel that covers a call, without a self-check."""

    def __init__(self):
        backend = Backend()
        super().__init__(backend.library)
        self.launches = backend.launches


def normal(seed, shape, dtype=mx.float32):
    return mx.random.normal(shape, key=mx.random.key(seed)).astype(dtype)


def numbers(array):
    return np.asarray(array.astype(mx.float32))


def assert_close(actual, expected, dtype):
    """Within the rounding of `dtype`, measured against the largest value in each row."""
    assert actual.dtype == dtype
    assert actual.shape == expected.shape
    actual, expected = numbers(actual), numbers(expected)
    assert np.isfinite(expected).all()
    limit = ROUNDING[dtype] * np.abs(expected).max(axis=-1, keepdims=True)
    np.testing.assert_array_less(np.abs(actual - expected) / (limit + 1e-30), 1)
