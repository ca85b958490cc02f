import mlx.core as mx
import pytest

from ds4.kernels.ops import Ops
from tests.metal.backend import FLOATS, assert_close, normal


def check(ops, stops, key_heads=2, heads=4, key_size=64, value_size=12, dtype=mx.float32):
    rows = stops[-1]
    q, k = (
        (normal(seed, (1, rows, key_heads, key_size)) * key_size**-0.5).astype(dtype)
        for seed in range(2)
    )
    v = normal(2, (1, rows, heads, value_size), dtype)
    decay = mx.sigmoid(normal(3, (1, rows, heads)) + 2)
    beta = mx.sigmoid(normal(4, (1, rows, heads), dtype))
    state = normal(5, (1, heads, value_size, key_size))

    output, states = ops.gated_delta(q, k, v, decay, beta, state, stops)

    wide = (array.astype(mx.float32) for array in (q, k, v, decay, beta))
    expected_output, expected_states = Ops().gated_delta(*wide, state, stops)
    assert_close(output, expected_output, dtype)
    for actual, expected in zip(states, expected_states, strict=True):
        assert_close(actual, expected, mx.float32)
    return states


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("size", [64, 128, 256])
def test_states_at_each_stop(ops, size, dtype):
    check(ops, [1, 4, 6], key_size=size, dtype=dtype)
    assert ops.launches == {"gated_delta": 1}


@pytest.mark.parametrize(
    ("stops", "launches"),
    [
        ([1], 1),
        ([64], 1),
        (range(1, 8), 1),
        (range(1, 9), 1),
        (range(1, 10), 2),
        (range(2, 36, 2), 3),
    ],
    ids=str,
)
def test_stop_counts_around_the_buffer_limit(ops, stops, launches):
    check(ops, list(stops))
    assert ops.launches == {"gated_delta": launches}


def test_a_captured_state_keeps_no_other_alive(ops):
    def kept_bytes(keep):
        before = mx.get_active_memory()
        states = check(ops, [1, 2, 3, 4], value_size=128)[:keep]
        mx.eval(states)
        mx.synchronize()
        return mx.get_active_memory() - before

    kept_bytes(0)
    one_state = 4 * 128 * 64 * 4
    assert one_state <= kept_bytes(1) < 2 * one_state


@pytest.mark.parametrize(("stops", "key_size"), [([2, 65], 64), ([1, 2], 48)])
def test_a_long_span_or_an_odd_size_takes_the_twin(ops, stops, key_size):
    check(ops, stops, key_size=key_size)
    assert not ops.launches
