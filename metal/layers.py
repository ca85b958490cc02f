"""The small ops between a decode step's matrix products, fused."""

from typing import NamedTuple

import mlx.core as mx

from ds4.metal.library import SIMD, Library, scalar

WIDEST = 16384
"""A thread of `add_norm` holds its share of a row in registers, which bounds the row."""

_THREADS = 256


class HeadLayout(NamedTuple):
    """The template parameters of attention_prologue.metal that a model fixes."""

    heads: int
    kv_heads: int
    size: int
    rotated: int
    interleaved: bool
    normed: bool
    gated: bool


_LAYOUT = [name.upper() for name in HeadLayout._fields]


def add_norm(
    library: Library, x: mx.array, y: mx.array, weight: mx.array, eps: float
) -> tuple[mx.array, mx.array]:
    """Returns `x + y` and its RMS norm. Rows are a multiple of 4 wide, from 8 to WIDEST."""
    shape, dtype = x.shape, x.dtype
    total, normed = library.kernel("add_norm", ["x", "y", "weight", "eps"], ["sum", "normed"])(
        inputs=[x, y, weight, scalar(eps)],
        template=[("T", dtype), ("WIDTH", shape[-1]), ("THREADS", _THREADS)],
        grid=(_THREADS, x.size // shape[-1], 1),
        threadgroup=(_THREADS, 1, 1),
        output_shapes=[shape, shape],
        output_dtypes=[dtype, dtype],
    )
    return total, normed


def attention_prologue(
    library: Library,
    layout: HeadLayout,
    projected: mx.array,
    turns: mx.array,
    weights: tuple[mx.array, mx.array] | None,
    eps: float,
) -> list[mx.array]:
    """Returns queries and keys, [batch, heads, tokens, size], and any gates, [batch, tokens, all].

    `projected` is [batch, tokens, width], and `weights` are those of the query and key norms.
    """
    batch, tokens, width = projected.shape
    heads, kv_heads, size = layout.heads, layout.kv_heads, layout.size
    outputs = ["queries", "keys", "gates"][: 2 + layout.gated]
    shapes = [(batch, tokens, heads, size), (batch, tokens, kv_heads, size)]
    inputs = ["projected", "turns", "query_weight", "key_weight", "eps"]
    kernel = library.kernel("attention_prologue", inputs, outputs, {"GATES": outputs[-1]})
    queries, keys, *gates = kernel(
        inputs=[projected, turns, *(weights or (projected, projected)), scalar(eps)],
        template=[("T", projected.dtype), ("WIDTH", width), *zip(_LAYOUT, layout, strict=True)],
        grid=(SIMD, heads + kv_heads, batch * tokens),
        threadgroup=(SIMD, 1, 1),
        output_shapes=[*shapes, (batch, tokens, heads * size)][: len(outputs)],
        output_dtypes=[projected.dtype] * len(outputs),
    )
    return [queries.swapaxes(1, 2), keys.swapaxes(1, 2), *gates]
