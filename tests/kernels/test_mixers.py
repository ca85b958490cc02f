import copy

import mlx.core as mx
import numpy as np
import pytest

from ds4.kernels.segment import Segment
from tests.kernels import references
from tests.kernels.backends import each_backend, each_cpu, each_dtype, ops_for, tolerance
from tests.kernels.references import Maker, assert_close, exact


def segment(make, rows, length, window=None, size=32, value_size=32, spare=3):
    keys, values = (make.noise(1, 2, length + spare, width) for width in (size, value_size))
    keys[..., length:, :] = values[..., length:, :] = mx.nan
    return Segment(rows, keys, values, length, window)


@each_backend
@each_dtype
@pytest.mark.parametrize(
    ("rows", "length", "window"),
    [(1, 1, None), (1, 128, None), (5, 259, None), (1, 300, 20), (70, 170, 9), (140, 140, None)],
)
def test_one_sequence(backend, dtype, rows, length, window):
    make = Maker(dtype)
    own, queries = segment(make, rows, length, window), make.noise(1, rows, 6, 32).swapaxes(1, 2)
    expected = references.attend(exact(queries)[0], own, 0.25)
    result = ops_for(backend).attend(queries, [own], 0.25)
    assert result.dtype == dtype
    assert_close(result[0], expected, tolerance(backend, dtype))


@each_backend
@pytest.mark.parametrize(("size", "value_size"), [(16, 16), (64, 64), (96, 80), (8, 8)])
def test_a_packed_batch_with_sinks(backend, size, value_size):
    make = Maker(mx.float32)
    shapes = [(1, 200, None), (4, 4, None), (3, 150, 30)]
    segments = [segment(make, *shape, size, value_size, spare=0) for shape in shapes]
    queries, sinks = make.noise(8, 4, 1, size), 3 * make.noise(4)
    own = np.split(exact(queries)[:, :, 0].swapaxes(0, 1), [1, 5], axis=1)
    expected = [references.attend(*pair, 0.2, sinks) for pair in zip(own, segments, strict=True)]
    result = ops_for(backend).attend(queries, segments, 0.2, sinks)
    assert_close(result[:, :, 0].swapaxes(0, 1), np.concatenate(expected, axis=1), 2e-5)


@each_backend
def test_a_mask_hides_keys_in_place_of_the_window(backend):
    make = Maker(mx.float32)
    own, queries = segment(make, 5, 260, window=2), make.noise(1, 4, 5, 32)
    mask = np.tril(make.rng.random((5, 260)) < 0.7, 254) | np.eye(5, 260, 255, bool)
    mask[0, :128], mask[1, :128] = False, True
    result = ops_for(backend).attend_masked(queries, own, mx.array(mask), 0.2)
    for row, visible in enumerate(mask):
        seen = mx.array(np.flatnonzero(visible))
        alone = Segment(1, own.keys[:, :, seen], own.values[:, :, seen], seen.size)
        expected = references.attend(exact(queries)[0, :, row : row + 1], alone, 0.2)
        assert_close(result[0, :, row : row + 1], expected, 2e-5)


@each_cpu
def test_buffers_of_any_layout(backend):
    make = Maker(mx.float32)
    keys, values = make.noise(1, 2, 16, 140).swapaxes(2, 3), make.noise(1, 140, 2, 16)
    own, queries = Segment(2, keys, values.swapaxes(1, 2), 135), make.noise(1, 2, 2, 16)
    expected = references.attend(exact(queries)[0], own, 0.3)
    assert_close(ops_for(backend).attend(queries, [own], 0.3)[0], expected, 2e-5)


@each_cpu
@each_dtype
@pytest.mark.parametrize("window", [None, 150])
def test_prefill_decode_and_batches_agree_bit_for_bit(backend, dtype, window):
    make, ops = Maker(dtype), ops_for(backend)
    whole, queries = segment(make, 400, 400, window), make.noise(1, 6, 400, 32)
    prefilled = ops.attend(queries, [whole], 0.25)
    for start, end in [(0, 1), (127, 128), (128, 129), (250, 262), (399, 400)]:
        part = Segment(end - start, whole.keys, whole.values, end, window)
        own, expected = queries[:, :, start:end], prefilled[:, :, start:end]
        assert mx.array_equal(ops.attend(own, [part], 0.25), expected)
        packed = ops.attend(mx.tile(own.swapaxes(0, 2), (7, 1, 1, 1)), [part] * 7, 0.25)
        assert mx.array_equal(packed[start - end :].swapaxes(0, 2), expected)


@each_cpu
def test_segments_that_do_not_fit_are_refused(backend):
    make = Maker(mx.float32)
    good, queries = segment(make, 2, 5), make.noise(1, 2, 2, 32)
    for rows, length in [(2, 9), (2, 1), (1, 5)]:
        with pytest.raises(ValueError, match="segment"):
            ops_for(backend).attend(queries, [Segment(rows, good.keys, good.values, length)], 1.0)


@each_backend
@pytest.mark.parametrize("packed", [False, True])
def test_write_rows_changes_the_given_arrays_and_no_copy_of_them(backend, packed):
    make = Maker(mx.bfloat16)
    starts, counts = ([4, 0, 7], [1, 3, 2]) if packed else ([2], [6])
    rows = make.noise(1, 2, 6, 5)
    buffers = [make.noise(1, 2, 9, 5) for _ in starts]
    snapshot, before = copy.copy(buffers[0]), exact(buffers[0])
    expected = [exact(buffer) for buffer in buffers]
    parts = np.split(exact(rows), np.cumsum(counts)[:-1], axis=2)
    for buffer, start, part in zip(expected, starts, parts, strict=True):
        buffer[:, :, start : start + part.shape[2]] = part
    ops_for(backend).write_rows(rows.swapaxes(0, 2) if packed else rows, buffers, starts, counts)
    assert np.array_equal([exact(buffer) for buffer in buffers], expected)
    assert np.array_equal(exact(snapshot), before)


@each_cpu
def test_write_rows_does_not_copy_a_buffer_that_is_not_shared(backend):
    buffers = [mx.zeros((1, 2, 1000, 16)) for _ in range(3)]

    def addresses():
        mx.eval(buffers)
        mx.synchronize()
        return [np.asarray(buffer).ctypes.data for buffer in buffers]

    before = addresses()
    ops_for(backend).write_rows(mx.ones((4, 2, 1, 16)), buffers, [0, 5, 999], [1, 2, 1])
    assert addresses() == before
    with pytest.raises(ValueError, match="do not fit"):
        ops_for(backend).write_rows(mx.ones((1, 2, 2, 16)), buffers[:1], [999], [2])


@each_backend
@each_dtype
@pytest.mark.parametrize(("sequences", "rows"), [(3, 1), (1, 2), (2, 7)])
@pytest.mark.parametrize(("key_size", "value_size"), [(32, 12), (8, 16)])
def test_gated_delta(backend, dtype, sequences, rows, key_size, value_size):
    inputs = references.delta_inputs(dtype, sequences, rows, 2, key_size, 4, value_size)
    output, history, state = ops_for(backend).gated_delta(*inputs)
    expected_output, expected_history, expected_state = references.gated_delta(*inputs)
    # The kernels leave a key size that is no multiple of 16 to the reference op.
    exactly = backend != "plain" and key_size == 32
    limit = tolerance(backend if exactly else "plain", dtype)
    assert (output.dtype, history.dtype, state.dtype) == (dtype, dtype, mx.float32)
    assert_close(output, expected_output, limit)
    assert_close(history, expected_history, 0)
    assert_close(state, expected_state, 2e-5 if exactly else limit)


def test_a_window_costs_no_mask_for_one_row_and_one_shared_mask_for_a_draft():
    make = Maker(mx.float32)
    keys, _, mask = segment(make, 1, 300, window=20).visible()
    assert (keys.shape[2], mask) == (20, None)
    first, later = (segment(make, 4, length, window=20).visible()[2] for length in (300, 304))
    assert first is later
    assert first.shape == (4, 23)
