"""The gated-delta layer between its input and output projections, in stock ops.

This is the reference for `Ops.gated_delta`. It computes what mlx-lm's layer does, in 9 launches
for a decode step of any number of sequences.
"""

import functools
from dataclasses import dataclass

import mlx.core as mx
from mlx_lm.models import gated_delta as stock
from mlx_lm.models.activations import precise_swiglu

from ds4.kernels.layers import Norm
from ds4.mac_settings import has_metal

DeltaResult = tuple[mx.array, mx.array, mx.array]
"""The output, the new history and the new state."""

_KEY_EPS = 1e-6
"""Added to the squared length of a query or a key. The Metal and CPU kernels use it too."""


@dataclass(frozen=True, slots=True, kw_only=True)
class DeltaWeights:
    key_heads: int
    key_size: int
    heads: int
    value_size: int
    convolution: mx.array
    """[channels, taps, 1], oldest tap first. The channels are the queries, keys and values."""
    a_log: mx.array
    dt_bias: mx.array
    norm: Norm

    @property
    def channels(self) -> int:
        return 2 * self.key_heads * self.key_size + self.heads * self.value_size

    @property
    def arrays(self) -> tuple[mx.array, ...]:
        """In the order in which the Metal and CPU kernels take them."""
        return self.convolution, self.a_log, self.dt_bias, self.norm.weight

    def empty(self, sequences: int, dtype: mx.Dtype) -> tuple[mx.array, mx.array]:
        """The history and the state before the first token."""
        history = mx.zeros((sequences, self.convolution.shape[1] - 1, self.channels), dtype)
        return history, mx.zeros((sequences, self.heads, self.value_size, self.key_size))


def reference(
    weights: DeltaWeights, projected: mx.array, history: mx.array, state: mx.array
) -> DeltaResult:
    """See `Ops.gated_delta`."""
    key_heads, key_size, heads = weights.key_heads, weights.key_size, weights.heads
    sequences, rows, width = projected.shape
    qkv, z, b, a = mx.split(projected, [weights.channels, width - 2 * heads, width - heads], -1)
    convolved, history = _convolve(qkv, history, weights.convolution)

    qk, v = mx.split(convolved, [2 * key_heads * key_size], -1)
    qk = qk.reshape(sequences, rows, -1, key_size)
    qk = mx.fast.rms_norm(qk, _unit_length(key_size, qk.dtype), _KEY_EPS / key_size)
    q, k = mx.split(qk, 2, axis=2)
    v = v.reshape(sequences, rows, heads, -1)
    decay = stock.compute_g(weights.a_log, a, weights.dt_bias)
    on_gpu = key_size % 32 == 0 and has_metal()
    recur = stock.gated_delta_kernel if on_gpu else stock.gated_delta_ops
    y, state = recur(q, k, v, decay, mx.sigmoid(b), state)

    # mlx-lm also divides the queries by sqrt(key_size). That only scales y, and the norm removes
    # the scale, so a larger epsilon gives the same result without a launch.
    normed = mx.fast.rms_norm(y, weights.norm.weight, weights.norm.eps * key_size)
    output = precise_swiglu(y, z.reshape(y.shape), normed)
    return output.reshape(sequences, rows, -1), history, state


def _convolve(qkv: mx.array, history: mx.array, weight: mx.array) -> tuple[mx.array, mx.array]:
    """Returns the convolution after SiLU, and the new history."""
    if qkv.shape[1] == 1:
        shifted = mx.concatenate([history[:, 1:], qkv], axis=1)
        return _convolve_one_row(qkv, history, weight), shifted
    window = mx.concatenate([history, qkv], axis=1)
    convolved = mx.conv1d(window, weight, groups=weight.shape[0])
    # A bare slice would keep the whole window alive.
    return _silu(convolved), mx.contiguous(window[:, qkv.shape[1] :])


@mx.compile
def _convolve_one_row(qkv: mx.array, history: mx.array, weight: mx.array) -> mx.array:
    """For one row the convolution is elementwise, so it compiles into one kernel with SiLU."""
    window = [*mx.split(history, history.shape[1], axis=1), qkv]
    taps = mx.split(weight.reshape(weight.shape[:2]).T, len(window))
    first, *others = (
        row.astype(mx.float32) * tap.astype(mx.float32)
        for row, tap in zip(window, taps, strict=True)
    )
    total = sum(others, first)
    return (total * mx.sigmoid(total)).astype(qkv.dtype)


@functools.partial(mx.compile, shapeless=True)
def _silu(x: mx.array) -> mx.array:
    return x * mx.sigmoid(x)


@functools.cache
def _unit_length(size: int, dtype: mx.Dtype) -> mx.array:
    """The weight with which an RMS norm gives vectors of length 1."""
    return mx.array([size**-0.5] * size, dtype)
