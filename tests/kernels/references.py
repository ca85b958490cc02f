"""Each op in float64 numpy, written from its definition, and random weights to try it on."""

import mlx.core as mx
import numpy as np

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


def gated_delta(q, k, v, decay, beta, state):
    """One sequence, without the batch axis. Returns the outputs and the state after each row."""
    q, k = (x.repeat(v.shape[1] // x.shape[1], 1) for x in (q, k))
    outputs, states = [], []
    for row in range(len(v)):
        state = state * decay[row, :, None, None]
        surprise = v[row] - np.einsum("hvk,hk->hv", state, k[row])
        state = state + np.einsum("h,hv,hk->hvk", beta[row], surprise, k[row])
        outputs.append(np.einsum("hvk,hk->hv", state, q[row]))
        states.append(state)
    return np.stack(outputs), states
