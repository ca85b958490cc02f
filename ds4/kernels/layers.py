"""A model's dense layers as plain data, from which the ops make callables."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, TypeAlias

import mlx.core as mx

DECODE_ROWS = 64
"""Up to this many rows, a pass costs launches more than arithmetic, so fusing its ops pays."""

Offset: TypeAlias = int | mx.array
"""The first token's position: one for all rows of the batch, or an array with one for each."""

Layer: TypeAlias = Callable[[mx.array], mx.array]
Rope: TypeAlias = Callable[[mx.array, Offset], mx.array]
AddNorm: TypeAlias = Callable[[mx.array, mx.array], tuple[mx.array, mx.array]]
Prologue: TypeAlias = Callable[[mx.array, Offset], Sequence[mx.array]]
BlockStart: TypeAlias = Callable[[mx.array, Offset], Sequence[mx.array]]
BlockEnd: TypeAlias = Callable[[mx.array, mx.array], mx.array]


@dataclass(frozen=True, slots=True)
class Quantization:
    """MLX's affine scheme: a weight is its code times its group's scale, plus the group's bias."""

    scales: mx.array
    biases: mx.array
    group_size: int
    bits: int


@dataclass(frozen=True, slots=True)
class Matrix:
    weight: mx.array
    """One row for each output."""
    quantization: Quantization | None = None
    bias: mx.array | None = None


@dataclass(frozen=True, slots=True)
class Norm:
    weight: mx.array
    eps: float


@dataclass(frozen=True, slots=True)
class LayerNorm:
    weight: mx.array
    bias: mx.array
    eps: float


@dataclass(frozen=True, slots=True)
class Rotation:
    periods: mx.array
    """Positions per radian, for each rotated pair. Features past the pairs are left alone."""
    interleaved: bool = False
    """Whether a pair is two neighbours, rather than one feature from each half."""
    scale: float = 1.0


@dataclass(frozen=True, slots=True, kw_only=True)
class Heads:
    """How a merged projection's output becomes attention's queries and keys.

    Its columns are the query heads, then the key heads, and then any others, which are ignored.
    """

    queries: int
    keys: int
    size: int
    gated: bool
    """Whether each query head is followed by as many gates for its output."""
    query_norm: Norm | None
    key_norm: Norm | None
    rope: Rope
    """Turns the first `rotated` features of a head in pairs, and leaves the rest alone."""
    rotated: int
    interleaved: bool


@dataclass(frozen=True, slots=True)
class FeedForward:
    """down(activation(gate(x)) * up(x)), or with no gate, down(activation(up(x)))."""

    gate: Matrix | None
    up: Matrix
    down: Matrix
    activation: Literal["silu", "gelu", "gelu_tanh"] = "silu"


@dataclass(frozen=True, slots=True, kw_only=True)
class Block:
    """A Llama-style block: normed attention, then a normed SwiGLU, each added to its input."""

    attention_norm: Norm
    query: Matrix
    key: Matrix
    value: Matrix
    head_size: int
    query_norm: Norm | None
    key_norm: Norm | None
    rotation: Rotation
    output: Matrix
    feed_forward_norm: Norm
    feed_forward: FeedForward
