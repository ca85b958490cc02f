"""Each op in float64 numpy, written from its definition, and random weights to try it on."""

import mlx.core as mx
import numpy as np

from ds4.kernels.gated_delta import DeltaWeights
from ds4.kernels.layers import Block, FeedForward, Matrix, Norm, Quantization, Rotation


def exact(array):
    return np.array(array.astype(mx.float32)).astype(np.float64)


def assert_close(actual, expected, tolerance):
    """The tolerance is relative to the largest expected value."""
    assert actual.shape == expected.shape
    assert np.abs(exact(actual) - expected).max() <= tolerance * np.abs(expected).max()


class Maker:
    def __init__(self, dtype):
        self.dtype = dtype
        self.rng = np.random.default_rng(0)

    def noise(self, *shape, scale=1.0):
        values = scale * self.rng.standard_normal(shape, np.float32)
        return mx.array(values).astype(self.dtype)

    def matrix(self, outputs, width, bits=None, group=32, bias=False):
        weight = self.noise(outputs, width, scale=width**-0.5)
        offsets = self.noise(outputs) if bias else None
        if bits is None:
            return Matrix(weight, bias=offsets)
        codes, scales, biases = mx.quantize(weight, group, bits)
        return Matrix(codes, Quantization(scales, biases, group, bits), offsets)

    def norm(self, width):
        return Norm(1 + self.noise(width, scale=0.3), 0.05)

    def block(self, bits, value_bits):
        return Block(
            attention_norm=self.norm(96),
            query=self.matrix(64, 96, bits, bias=True),
            key=self.matrix(32, 96, bits),
            value=self.matrix(32, 96, value_bits),
            head_size=16,
            query_norm=self.norm(16),
            key_norm=self.norm(16),
            rotation=Rotation(100 ** (mx.arange(8) / 8)),
            output=self.matrix(96, 64, bits),
            feed_forward_norm=self.norm(96),
            feed_forward=FeedForward(
                self.matrix(160, 96, bits),
                self.matrix(160, 96, value_bits),
                self.matrix(96, 160, bits),
            ),
        )


def weights(matrix):
    packed = matrix.quantization
    if packed is None:
        return exact(matrix.weight)
    stream = np.unpackbits(np.array(matrix.weight).view(np.uint8), axis=1, bitorder="little")
    codes = stream.reshape(len(stream), -1, packed.bits) @ (1 << np.arange(packed.bits))
    scales, biases = (exact(x).repeat(packed.group_size, 1) for x in (packed.scales, packed.biases))
    return codes * scales + biases


def linear(matrix, x):
    return x @ weights(matrix).T + (0 if matrix.bias is None else exact(matrix.bias))


def rms_norm(norm, x):
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + norm.eps) * exact(norm.weight)


def rope(rotation, x, offset):
    """x is [batch, heads, tokens, size]."""
    pairs = rotation.periods.size
    positions = np.reshape(offset, (-1, 1, 1)) + np.arange(x.shape[2])
    turns = np.exp(1j * rotation.scale * positions[..., None] / exact(rotation.periods))
    first = 2 * np.arange(pairs) if rotation.interleaved else np.arange(pairs)
    second = first + (1 if rotation.interleaved else pairs)
    turned = (x[..., first] + 1j * x[..., second]) * turns
    result = x.copy()
    result[..., first], result[..., second] = turned.real, turned.imag
    return result


def swiglu(parts, x):
    gate = linear(parts.gate, x)
    return linear(parts.down, gate / (1 + np.exp(-gate)) * linear(parts.up, x))


def block_start(block, x, offset):
    normed = rms_norm(block.attention_norm, x)
    q, k, v = (
        linear(matrix, normed).reshape(*x.shape[:2], -1, block.head_size).swapaxes(1, 2)
        for matrix in (block.query, block.key, block.value)
    )
    q, k = rms_norm(block.query_norm, q), rms_norm(block.key_norm, k)
    return rope(block.rotation, q, offset), rope(block.rotation, k, offset), v


def block_end(block, x, attended):
    x = x + linear(block.output, attended.swapaxes(1, 2).reshape(*x.shape[:2], -1))
    return x + swiglu(block.feed_forward, rms_norm(block.feed_forward_norm, x))


def attend(queries, segment, scale, sinks=None):
    """Queries are [heads, rows, size]."""
    keys, values = (
        exact(buffer)[0, :, : segment.length].repeat(len(queries) // buffer.shape[1], 0)
        for buffer in (segment.keys, segment.values)
    )
    rows = []
    for row in range(segment.rows):
        end = segment.length - segment.rows + row + 1
        seen = slice(max(0, end - (segment.window or end)), end)
        shares = np.exp(scale * np.einsum("hd,hkd->hk", queries[:, row], keys[:, seen]))
        total = shares.sum(-1) + (0 if sinks is None else np.exp(exact(sinks)))
        rows.append(np.einsum("hk,hkd->hd", shares / total[:, None], values[:, seen]))
    return np.stack(rows, axis=1)


def delta_inputs(dtype, sequences, rows, key_heads=2, key_size=32, heads=4, value_size=8, taps=4):
    """The arguments of Ops.gated_delta."""
    make, full = Maker(dtype), Maker(mx.float32)
    channels = 2 * key_heads * key_size + heads * value_size
    weights = DeltaWeights(
        key_heads=key_heads,
        key_size=key_size,
        heads=heads,
        value_size=value_size,
        convolution=make.noise(channels, taps, 1, scale=0.5),
        a_log=full.noise(heads) - 1,
        dt_bias=make.noise(heads),
        norm=Norm(make.norm(value_size).weight, 0.002),
    )
    projected = make.noise(sequences, rows, channels + heads * (value_size + 2))
    history = make.noise(sequences, taps - 1, channels)
    return weights, projected, history, full.noise(sequences, heads, value_size, key_size)


def gated_delta(weights, projected, history, state):
    """Returns the output, the history and the state."""

    def logistic(x):
        return 1 / (1 + np.exp(-x))

    def unit(x):
        x = x.reshape(len(x), weights.key_heads, -1).repeat(heads // weights.key_heads, 1)
        return x / np.sqrt((x * x).sum(-1, keepdims=True) + 1e-6)

    heads, keys = weights.heads, weights.key_heads * weights.key_size
    window, state, outputs = exact(history), exact(state), []
    for token in exact(projected).swapaxes(0, 1):
        qkv, z, b, a = np.split(token, [weights.channels, -2 * heads, -heads], -1)
        window = np.concatenate([window, qkv[:, None]], 1)
        mixed = np.einsum("stc,ct->sc", window, exact(weights.convolution)[..., 0])
        window = window[:, 1:]
        q, k, v = np.split(mixed * logistic(mixed), [keys, 2 * keys], -1)
        q, k, v = unit(q) / np.sqrt(weights.key_size), unit(k), v.reshape(len(v), heads, -1)
        decay = np.exp(-np.exp(exact(weights.a_log)) * np.logaddexp(0, a + exact(weights.dt_bias)))
        state = state * decay[..., None, None]
        surprise = v - np.einsum("shvk,shk->shv", state, k)
        state = state + np.einsum("sh,shv,shk->shvk", logistic(b), surprise, k)
        y = np.einsum("shvk,shk->shv", state, q)
        y *= exact(weights.norm.weight) / np.sqrt(
            (y * y).mean(-1, keepdims=True) + weights.norm.eps
        )
        outputs.append(y.reshape(z.shape) * z * logistic(z))
    return np.stack(outputs, 1), window, state
