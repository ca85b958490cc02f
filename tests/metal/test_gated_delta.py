import mlx.core as mx
import pytest

from tests.kernels import references
from tests.metal.backend import FLOATS, assert_close


def check(ops, sequences, rows, dtype=mx.float32, **sizes):
    inputs = references.delta_inputs(dtype, sequences, rows, **sizes)
    output, history, state = ops.gated_delta(*inputs)
    expected_output, expected_history, expected_state = map(
        mx.array, references.gated_delta(*inputs)
    )
    assert_close(output, expected_output, dtype)
    assert mx.array_equal(history, expected_history)
    assert_close(state, expected_state, mx.float32)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize(("sequences", "rows"), [(1, 1), (9, 1), (1, 2), (2, 6), (1, 64)])
def test_any_number_of_sequences_and_rows_takes_one_launch(ops, sequences, rows, dtype):
    check(ops, sequences, rows, dtype)
    assert ops.launches == {"gated_delta": 1}


@pytest.mark.parametrize(("sequences", "rows"), [(1, 1), (2, 2)])
def test_the_default_models_heads(ops, sequences, rows):
    check(ops, sequences, rows, mx.bfloat16, key_heads=16, key_size=128, heads=32, value_size=128)
    assert ops.launches == {"gated_delta": 1}


@pytest.mark.parametrize(
    "sizes", [{"key_size": 256, "heads": 2}, {"key_size": 16, "value_size": 40, "taps": 2}], ids=str
)
def test_other_sizes(ops, sizes):
    check(ops, 2, 3, **sizes)
    assert ops.launches == {"gated_delta": 1}


@pytest.mark.parametrize(("rows", "key_size"), [(65, 32), (2, 24)])
def test_a_long_span_or_an_odd_size_takes_the_reference_op(ops, rows, key_size):
    check(ops, 1, rows, key_size=key_size)
    assert not ops.launches
