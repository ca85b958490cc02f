"""The 8-bit form of cache rows, in stock ops."""

import math
from typing import NamedTuple

import mlx.core as mx

GROUP = 32
"""Values that share a scale. A row size that it does not divide uses their greatest divisor."""


class Rows8(NamedTuple):
    """A value is its code times its group's scale, to within half that scale."""

    codes: mx.array
    """int8, [1, heads, rows, size]."""
    scales: mx.array
    """float32, [1, heads, rows, groups]: each group's largest magnitude over 127."""


def quantize(rows: mx.array) -> Rows8:
    groups = _grouped(rows)
    scales = mx.abs(groups).max(axis=-1, keepdims=True) / 127
    codes = mx.clip(mx.round(groups / mx.where(scales > 0, scales, 1)), -127, 127)
    return Rows8(codes.astype(mx.int8).reshape(rows.shape), scales.squeeze(-1))


def dequantize(rows: Rows8, dtype: mx.Dtype) -> mx.array:
    return (_grouped(rows.codes) * rows.scales[..., None]).astype(dtype).reshape(rows.codes.shape)


def _grouped(rows: mx.array) -> mx.array:
    *outer, size = rows.shape
    group = math.gcd(size, GROUP)
    return rows.astype(mx.float32).reshape(*outer, size // group, group)
