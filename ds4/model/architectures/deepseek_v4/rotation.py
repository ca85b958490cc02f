"""Rotary positions on the last features of a head."""

from typing import Any

import mlx.core as mx
from mlx_lm.models.rope_utils import YarnRoPE

from ds4.kernels.layers import Offset

_YARN_OPTIONS = ("original_max_position_embeddings", "beta_fast", "beta_slow")


class Rotation:
    """Rotates [batch, ..., tokens, size] in one op. An infinite period leaves a feature as is."""

    def __init__(self, size: int, rotated: int, options: dict[str, Any]) -> None:
        still = mx.full(((size - rotated) // 2,), mx.inf)
        self._forward = mx.concatenate([still, _periods(rotated, options)])
        self._backward = -self._forward
        mx.eval(self._forward, self._backward)

    def apply(self, x: mx.array, offset: Offset, stride: int = 1) -> mx.array:
        """Row i is at position `(offset + i) * stride`."""
        return _rope(x, self._forward, offset, stride)

    def undo(self, x: mx.array, offset: Offset) -> mx.array:
        return _rope(x, self._backward, offset, 1)


def _rope(x: mx.array, periods: mx.array, offset: Offset, stride: int) -> mx.array:
    return mx.fast.rope(
        x, x.shape[-1], traditional=True, base=None, scale=stride, offset=offset, freqs=periods
    )


def _periods(rotated: int, options: dict[str, Any]) -> mx.array:
    base = float(options["rope_theta"])
    kind = options.get("rope_type", options.get("type", "default"))
    if kind == "default":
        return base ** (mx.arange(0, rotated, 2) / rotated)
    if kind not in ("yarn", "deepseek_yarn"):
        raise ValueError(f"rope scaling of type {kind!r} is not supported")
    # V4 uses YaRN's periods, but not its scaling of attention.
    known = {key: options[key] for key in _YARN_OPTIONS if key in options}
    periods: mx.array = YarnRoPE(
        rotated, base=base, scaling_factor=options["factor"], **known
    )._freqs
    return periods
