import mlx.core as mx
import numpy as np
import pytest

from ds4.kernels.ops import Ops
from tests.metal.backend import FLOATS, normal, numbers

SPANS = [(0, 13), (0, 1), (12, 1), (3, 6), (9, 13), (12, 2)]
SIZES = [(64, 64), (128, 32), (96, 256)]


def buffers(sizes, dtype):
    return [normal(seed, (1, 3, 13, size), dtype) for seed, size in enumerate(sizes)]


def assert_same_bits(actual, expected):
    for ours, theirs in zip(actual, expected, strict=True):
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
        assert mx.array_equal(ours.view(mx.uint8), theirs.view(mx.uint8))


def assert_same_codes(actual, expected):
    if not mx.metal.is_available():
        assert_same_bits(actual, expected)
    # A GPU's division may differ in its last bit, which moves a value that lies between two codes.
    np.testing.assert_allclose(numbers(actual.scales), numbers(expected.scales), rtol=1e-6)
    apart = np.abs(numbers(actual.codes) - numbers(expected.codes))
    assert apart.max() <= 1
    assert apart.mean() < 0.02


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("sizes", [*SIZES, (512, 8)], ids=str)
def test_lossless_copies_keep_every_bit(ops, sizes, dtype):
    keys, values = buffers(sizes, dtype)
    keys[0, 1, 12, :3] = mx.array([mx.nan, -mx.inf, -0.0])
    for first, count in SPANS:
        packed = ops.pack(keys, values, first, count)
        assert_same_bits(packed, Ops().pack(keys, values, first, count))
        for capacity in (count, 40):
            assert_same_bits(ops.restore(*packed, capacity), Ops().restore(*packed, capacity))
        assert_same_bits(
            ops.restore(keys, values, 14, count), Ops().restore(keys, values, 14, count)
        )
    assert ops.launches == {"copy_rows": 4 * len(SPANS)}


@pytest.mark.parametrize(("sizes", "dtype"), list(zip(SIZES, FLOATS, strict=True)), ids=str)
def test_8_bit_copies_match_the_reference(ops, sizes, dtype):
    keys, values = buffers(sizes, dtype)
    keys[0, 0, 12] = 0
    keys[0, 1, 12, 5] = 60000
    for first, count in SPANS:
        packed = ops.pack_8bit(keys, values, first, count)
        for ours, theirs in zip(packed, Ops().pack_8bit(keys, values, first, count), strict=True):
            assert_same_codes(ours, theirs)
        actual = ops.restore_8bit(*packed, 20, dtype)
        assert_same_bits(actual, Ops().restore_8bit(*packed, 20, dtype))
    assert ops.launches == {"pack_8bit": len(SPANS), "restore_8bit": len(SPANS)}


@pytest.mark.parametrize("sizes", [(64, 64), (80, 6)], ids=str)
def test_8_bits_lose_at_most_half_a_step(ops, sizes):
    originals = buffers(sizes, mx.float32)
    restored = ops.restore_8bit(*ops.pack_8bit(*originals, 4, 13), 13, mx.float32)
    for original, copy in zip(originals, restored, strict=True):
        unrolled = numbers(mx.roll(original, -4, axis=2))
        step = np.abs(unrolled).max(axis=-1, keepdims=True) / 127
        assert (np.abs(numbers(copy) - unrolled) <= 0.501 * step).all()


@pytest.mark.parametrize(("sizes", "count"), [((64, 0), 5), ((64, 6), 5), ((64, 64), 0)], ids=str)
def test_empty_or_odd_rows_take_the_reference(ops, sizes, count):
    keys, values = buffers(sizes, mx.float16)
    packed = ops.pack(keys, values, 2, count)
    assert [array.shape for array in packed] == [(1, 3, count, size) for size in sizes]
    assert not ops.launches
