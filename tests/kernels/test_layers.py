import mlx.core as mx
import numpy as np
import pytest

from ds4.kernels.layers import FeedForward, LayerNorm, Matrix, Rotation
from tests.kernels import references
from tests.kernels.backends import each_backend, each_cpu, each_dtype, ops_for, tolerance
from tests.kernels.references import Maker, assert_close, exact

FORMATS = [(None, None), (4, 32), (4, 64), (4, 128), (8, 32), (8, 64), (8, 128)]


@each_backend
@each_dtype
@pytest.mark.parametrize(("bits", "group"), FORMATS)
def test_linear(backend, dtype, bits, group):
    make = Maker(dtype)
    # Sizes that end inside a panel, a tile of rows and a vector of scales.
    for outputs, rows in [(1, 1), (64, 2), (33, 7), (77, 13), (5, 101)]:
        matrix = make.matrix(outputs, 3 * (group or 14), bits, group, bias=outputs % 2)
        x = make.noise(1, rows, 3 * (group or 14))
        result = ops_for(backend).linear(matrix)(x)
        assert result.dtype == dtype
        assert_close(result, references.linear(matrix, exact(x)), tolerance(backend, dtype))


@each_cpu
@each_dtype
@pytest.mark.parametrize("bits", [None, 4, 8])
def test_a_row_is_the_same_in_any_batch_and_on_any_number_of_threads(backend, dtype, bits):
    make = Maker(dtype)
    block = make.block(bits, bits)
    x, attended = make.noise(110, 1, 96), make.noise(110, 4, 1, 16)

    def run(ops, rows):
        q, k, v = ops.block_start(block)(x[rows], mx.arange(110)[rows])
        end = ops.block_end(block)(x[rows], attended[rows])
        return mx.concatenate([part.flatten(1) for part in (q, k, v, end)], axis=1)

    whole = run(ops_for(backend), slice(None))
    for count in range(1, 10):
        rows = slice(92, 92 + count)
        assert mx.array_equal(run(ops_for(backend, threads=1), rows), whole[rows])


@each_cpu
def test_an_outlier_does_not_drown_the_other_features(backend):
    make = Maker(mx.float16)
    matrix = make.matrix(32, 128, 8, 64)
    matrix.quantization.scales[:, 0] = matrix.quantization.biases[:, 0] = 0
    x = make.noise(1, 128)
    x[0, 0] = 500
    assert_close(ops_for(backend).linear(matrix)(x), references.linear(matrix, exact(x)), 0.01)


@each_cpu
@pytest.mark.parametrize("bits", [None, 4])
def test_nan_and_zeros_stay_in_their_rows(backend, bits):
    make = Maker(mx.bfloat16)
    x = make.noise(3, 64)
    x[0, 5], x[1] = mx.nan, 0
    result = exact(ops_for(backend).linear(make.matrix(40, 64, bits))(x))
    assert np.isnan(result[0]).all()
    assert (result[1] == 0).all()
    assert np.isfinite(result[2]).all()


@each_cpu
def test_inputs_of_any_layout_and_type(backend):
    make = Maker(mx.bfloat16)
    matrix = make.matrix(20, 32, 4)
    layer = ops_for(backend).linear(matrix)
    for x in [
        make.noise(32),
        make.noise(32, 5).T,
        make.noise(6, 64)[::-2, ::2],
        mx.broadcast_to(make.noise(1, 1, 32), (2, 3, 32)),
        make.noise(2, 1, 3, 2, 32),
        make.noise(2, 32).astype(mx.float32),
    ]:
        assert layer(x).dtype == x.dtype
        assert_close(layer(x), references.linear(matrix, exact(x)), tolerance(backend, x.dtype))
    assert exact(layer(make.noise(0, 32))).shape == (0, 20)
    with pytest.raises(ValueError, match="does not fit"):
        layer(make.noise(2, 64))


@each_cpu
def test_weights_without_a_kernel_run_on_the_reference(backend):
    make = Maker(mx.float16)
    for matrix, width in [(make.matrix(8, 64, bits=3), 64), (make.matrix(8, 7), 7)]:
        x = make.noise(2, width)
        assert mx.array_equal(*(ops_for(name).linear(matrix)(x) for name in (backend, "plain")))


@each_cpu
def test_weights_are_not_copied(backend):
    matrix = Maker(mx.bfloat16).matrix(1024, 256, 4)
    mx.eval(matrix.weight, matrix.quantization.scales, matrix.quantization.biases)
    mx.synchronize()
    before = mx.get_active_memory()
    layer = ops_for(backend).linear(matrix)
    assert mx.get_active_memory() <= before
    del matrix
    assert layer(mx.ones(256, mx.bfloat16)).abs().sum() > 0


@each_backend
@each_dtype
@pytest.mark.parametrize("bits", [None, 4, 8])
def test_embedding(backend, dtype, bits):
    matrix = Maker(dtype).matrix(50, 64, bits)
    tokens = np.array([[0, 49, 7], [7, 3, 21]])
    for ids in (mx.array(tokens), mx.array(tokens.T.astype(np.uint32)).T):
        result = ops_for(backend).embedding(matrix)(ids)
        assert result.dtype == dtype
        assert_close(result, references.weights(matrix)[tokens], tolerance(backend, dtype))


@each_cpu
def test_a_token_outside_the_table_reads_nothing(backend):
    rows = ops_for(backend).embedding(Matrix(mx.ones((4, 8))))(mx.array([4, 2**30, -5]))
    assert mx.isnan(rows).all()


@each_backend
@each_dtype
def test_rms_norm(backend, dtype):
    make = Maker(dtype)
    norm, x = make.norm(41), make.noise(2, 5, 3, 41).swapaxes(1, 2)
    expected = references.rms_norm(norm, exact(x))
    assert_close(ops_for(backend).rms_norm(norm)(x), expected, tolerance(backend, dtype))


@each_backend
@each_dtype
@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("offset", [0, 17, [5, 0, 40]], ids=str)
def test_rope(backend, dtype, interleaved, offset):
    rotation = Rotation(1000 ** (mx.arange(6) / 6), interleaved, scale=0.5)
    x = Maker(dtype).noise(3, 4, 2, 20).swapaxes(1, 2)
    given = offset if isinstance(offset, int) else mx.array(offset)
    expected = references.rope(rotation, exact(x), offset)
    assert_close(ops_for(backend).rope(rotation)(x, given), expected, tolerance(backend, dtype))


@each_backend
@each_dtype
@pytest.mark.parametrize(("bits", "value_bits"), [(None, None), (4, 4), (8, 8), (4, 8)])
def test_fused_layers(backend, dtype, bits, value_bits):
    make, ops = Maker(dtype), ops_for(backend)
    block = make.block(bits, value_bits)
    # Mixed formats are not fused, so they round between their steps.
    allowed = tolerance(backend if bits == value_bits else "plain", dtype)
    tokens = 3 if backend == "plain" else 51
    x, attended = make.noise(2, tokens, 96), make.noise(2, 4, tokens, 16)

    started = ops.block_start(block)(x, mx.array([9, 2]))
    for part, expected in zip(
        started, references.block_start(block, exact(x), [9, 2]), strict=True
    ):
        assert_close(part, expected, allowed)
    expected = references.block_end(block, exact(x), exact(attended))
    assert_close(ops.block_end(block)(x, attended), expected, allowed)
    expected = references.swiglu(block.feed_forward, exact(x))
    assert_close(ops.feed_forward(block.feed_forward)(x), expected, allowed)


@each_backend
@each_dtype
def test_layer_norm(backend, dtype):
    make = Maker(dtype)
    norm, x = LayerNorm(make.noise(70), make.noise(70), 0.1), make.noise(2, 5, 70) + 3
    centred = exact(x) - exact(x).mean(-1, keepdims=True)
    scaled = centred / np.sqrt(centred.var(-1, keepdims=True) + 0.1)
    expected = scaled * exact(norm.weight) + exact(norm.bias)
    assert_close(ops_for(backend).layer_norm(norm)(x), expected, tolerance(backend, dtype))


@each_cpu
@pytest.mark.parametrize(("tanh", "gated"), [(False, False), (True, False), (True, True)])
@pytest.mark.parametrize("bits", [None, 8])
def test_gelu_mlp(backend, tanh, gated, bits):
    make = Maker(mx.float32)
    hidden = 128 if bits else 70
    gate = make.matrix(hidden, 64, bits) if gated else None
    up, down = make.matrix(hidden, 64, bits, bias=True), make.matrix(40, hidden, bits)
    weights = FeedForward(gate, up, down, "gelu_tanh" if tanh else "gelu")
    x = make.noise(101, 64) * 3
    expected = exact(ops_for("plain").feed_forward(weights)(x))
    assert_close(ops_for(backend).feed_forward(weights)(x), expected, 2e-5)


@each_backend
@pytest.mark.parametrize("lengths", [[1], [7, 7], [3, 270, 1, 40]])
@pytest.mark.parametrize(("causal", "reach"), [(False, None), (True, None), (False, 5), (True, 5)])
def test_attention_stays_within_each_sequence_and_its_reach(backend, lengths, causal, reach):
    make, rows = Maker(mx.float32), sum(lengths)
    q, k, v = make.noise(rows, 4, 16), make.noise(rows, 2, 16), make.noise(rows, 2, 16)
    owner, age = np.repeat(range(len(lengths)), lengths), np.arange(rows)[:, None] - np.arange(rows)
    seen = (owner[:, None] == owner) & (abs(age) <= (reach or rows)) & ((age >= 0) | (not causal))
    keys, values = (exact(x).repeat(2, axis=1).swapaxes(0, 1) for x in (k, v))
    weights = np.exp(exact(q).swapaxes(0, 1) @ keys.swapaxes(1, 2) * 0.3) * seen
    expected = (weights / weights.sum(-1, keepdims=True) @ values).swapaxes(0, 1)
    result = ops_for(backend).attend_whole(q, k, v, lengths, 0.3, causal=causal, reach=reach)
    assert_close(result, expected, 2e-5)
