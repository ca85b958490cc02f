from dataclasses import fields, replace

import mlx.core as mx
import pytest

from ds4.kernels.ops import Ops
from ds4.kernels.segment import Segment
from ds4.metal import attention
from tests.metal.backend import FLOATS, assert_close, normal


def segments_of(sequences, kv_heads, size, dtype):
    """Each is a length, or (rows, length, window). Rows past the length hold NaN."""
    segments = []
    for index, sequence in enumerate(sequences):
        rows, length, window = (1, sequence, None) if isinstance(sequence, int) else sequence
        junk = mx.full((1, kv_heads, index % 3, size), mx.nan, dtype)
        keys, values = (
            mx.concatenate([normal(seed, (1, kv_heads, length, size), dtype), junk], axis=2)
            for seed in (2 * index, 2 * index + 1)
        )
        segments.append(Segment(rows, keys, values, length, window))
    return segments


def widen(array):
    return None if array is None else array.astype(mx.float32)


def check(ops, sequences, heads=4, kv_heads=2, size=64, dtype=mx.float32, sinks=None, scale=0.2):
    segments = segments_of(sequences, kv_heads, size, dtype)
    queries = normal(99, (sum(each.rows for each in segments), heads, 1, size), dtype)
    wide = [replace(each, keys=widen(each.keys), values=widen(each.values)) for each in segments]
    with mx.stream(mx.cpu):
        expected = Ops().attend(widen(queries), wide, scale, widen(sinks))
    assert_close(ops.attend(queries, segments, scale, sinks), expected, dtype)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("size", [64, 128, 256])
def test_ragged_lengths(ops, size, dtype):
    check(ops, [1, 2, 31, 32, 33, 65, 200], size=size, dtype=dtype)
    assert ops.launches == {"attend_split": 1, "attend_merge": 1}


@pytest.mark.parametrize(
    ("heads", "kv_heads", "size"), [(2, 2, 32), (9, 3, 64), (7, 1, 128), (16, 1, 128), (6, 1, 256)]
)
def test_head_groups(ops, heads, kv_heads, size):
    check(ops, [5, (2, 70, None)], heads, kv_heads, size)
    assert ops.launches["attend_split"] == 1


@pytest.mark.parametrize(
    ("batch", "splits", "merges"), [(2, 1, 1), (8, 1, 1), (9, 2, 1), (32, 4, 1), (34, 5, 2)]
)
def test_batches_around_the_buffer_limit(ops, batch, splits, merges):
    check(ops, [(1 + index % 2, 3 + 2 * index, None) for index in range(batch)], 2, 1, 32)
    assert ops.launches == {"attend_split": splits, "attend_merge": merges}


def test_the_default_models_heads(ops):
    check(ops, [3 + 4 * index for index in range(10)], 16, 4, 256, mx.bfloat16)
    assert ops.launches == {"attend_split": 2, "attend_merge": 1}


def test_drafts_attend_causally_within_their_windows(ops):
    check(ops, [(4, 4, None), (8, 90, 40), (3, 17, 16), (3, 16, 16), (1, 100, 1), (2, 5, 64)])
    assert ops.launches["attend_split"] == 1


def test_a_wrapped_ring_needs_no_unrolling(ops):
    ordered = segments_of([48, 9], 2, 64, mx.float32)
    first = ordered[0]
    ring = replace(first, keys=mx.roll(first.keys, 13, 2), values=mx.roll(first.values, 13, 2))
    queries = normal(9, (2, 4, 1, 64))
    actual = ops.attend(queries, [ring, ordered[1]], 0.2)
    assert_close(actual, Ops().attend(queries, ordered, 0.2), mx.float32)
    assert ops.launches["attend_split"] == 1


@pytest.mark.parametrize("heads", [4, 8])
def test_sinks(ops, heads):
    sinks = mx.array([-30, 0, 3, 40] * (heads // 4), mx.bfloat16)
    check(ops, [1, (2, 80, 8), 70], heads=heads, dtype=mx.bfloat16, sinks=sinks)
    assert ops.launches["attend_merge"] == 1


def test_scores_that_would_overflow_a_plain_softmax(ops):
    check(ops, [100, 37], dtype=mx.float16, scale=40.0)


def test_more_splits_than_threads_to_merge_them(ops):
    check(ops, [9000, 3], heads=2, kv_heads=2, size=32, scale=0.5)


def test_long_segments_take_the_reference_and_their_neighbours_the_kernel(ops):
    check(ops, [5, 6, (9, 30, None), (20, 20, 8), 7, (2, 8, None), (12, 12, None), 4])
    assert ops.launches["attend_split"] == 2


@pytest.mark.parametrize(("sequences", "size"), [([40], 64), ([4, 9], 96)])
def test_a_lone_sequence_or_an_odd_size_takes_the_reference(ops, sequences, size):
    check(ops, sequences, size=size)
    assert not ops.launches


def test_the_kernel_knows_every_field_of_a_segment():
    """It would ignore a new one. MetalOps must send segments that use it to the reference op."""
    known = ["rows", "keys", "values", "length", "window"]
    assert [field.name for field in fields(Segment)] == known


def test_work_is_split_evenly_and_scratch_space_is_bounded():
    extents = tuple(attention.Extent(1, n, n, n) for n in (1_000_000, 100_000, 50))
    (plan,), _ = attention._plan(extents, head_groups=8)
    assert len({keys_a_split for _, _, _, _, keys_a_split, *_ in plan.tasks.tolist()}) == 1
    assert 2000 <= 8 * plan.all_splits <= 2100
