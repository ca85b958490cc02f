"""Hyper-connections: several residual streams, [batch, tokens, streams, width], in place of one."""

import mlx.core as mx
from mlx.nn.layers.base import Module

from ds4.model.architectures.deepseek_v4.config import ModelArgs
from ds4.model.architectures.deepseek_v4.fusion import fused


class StreamHead(Module):
    """Merges the streams for the output head."""

    def __init__(self, args: ModelArgs) -> None:
        super().__init__()
        self.args = args
        self.fn = mx.zeros((args.hc_mult, args.hc_mult * args.hidden_size))
        self.base = mx.zeros((args.hc_mult,))
        self.scale = mx.ones((1,))

    def __call__(self, streams: mx.array) -> mx.array:
        flat = streams.flatten(-2).astype(mx.float32)
        mixed = mx.fast.rms_norm(flat, None, self.args.rms_norm_eps) @ self.fn.T
        return merge(streams, mx.sigmoid(mixed * self.scale + self.base) + self.args.hc_eps)


def merge(streams: mx.array, shares: mx.array) -> mx.array:
    """A block's input, from each stream's share."""
    count = streams.shape[-2]
    weights, values = mx.split(shares[..., None], count, -2), mx.split(streams, count, -2)
    return _weighted_sum([*weights], [*values]).squeeze(-2)


def spread(streams: mx.array, output: mx.array, gains: mx.array, flows: mx.array) -> mx.array:
    """The next streams: `flows[..., i, j]` of stream i goes to j, with `gains[j]` of the output."""
    count = streams.shape[-2]
    return _weighted_sum(
        [*mx.split(flows.swapaxes(-1, -2), count, -1), gains[..., None]],
        [*mx.split(streams, count, -2), output[..., None, :]],
    )


@fused
def _weighted_sum(weights: list[mx.array], values: list[mx.array]) -> mx.array:
    """One kernel, which sums in float32 but never stores a float32 copy of the streams."""
    first, *rest = (weight * value for weight, value in zip(weights, values, strict=True))
    return sum(rest, first).astype(values[0].dtype)
