"""What the towers share: cutting patches, attention within an image, and running in pieces."""

import math
import time
from collections.abc import Callable, Generator, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import mlx.core as mx
import numpy as np
from mlx import nn
from numpy.typing import NDArray

from ds4.kernels.layers import Layer
from ds4.kernels.ops import Ops
from ds4.model.architectures.gelu_mlp import USES_TANH, GeluFeedForward
from ds4.model.forward.images import Splicing
from ds4.tokens import VisionFamily

Pieces = Generator[mx.array, None, mx.array]
"""Yields arrays to evaluate, between which other work may run, and returns the result."""

_HEAD_STEP = 16
"""MLX's fused attention and our CPU kernel need a head size that is a multiple of this."""

_MOST_SCORES = 1 << 26
"""In one piece of attention, unless a single head has more. It bounds memory and time."""


@dataclass(frozen=True)
class Patches:
    """An image's patches. Those that merge into one row of the prompt follow each other."""

    values: mx.array
    """[patches, patch size * patch size * 3]"""
    down: NDArray[np.int_]
    across: NDArray[np.int_]


class Tower(nn.Module):
    family: ClassVar[VisionFamily]
    prefix: ClassVar[str]
    """A pattern for the start of its weights' names, in the original files and in mlx-vlm's."""
    renames: ClassVar[Mapping[str, str]]
    """Patterns and their replacements, for the rest of those names."""
    mean_and_deviation: ClassVar[tuple[float, float]] = (0.5, 0.5)
    """Of pixel values from 0 to 1, unless the model's files give others."""

    patch_size: int
    merge_size: int
    """How many patches each way make one row of the prompt."""
    patch_embedding: nn.Linear

    def sanitize(self, weights: dict[str, mx.array]) -> dict[str, mx.array]:
        """Gives the renamed weights the shapes that the modules have."""
        raise NotImplementedError

    def splicing(self, trunk: Any) -> Splicing:
        """`trunk` is the language model's module with its embedding and layers."""
        return Splicing(embed=trunk.embed_tokens)

    def encode(self, patches: Patches, ops: Ops) -> Pieces:
        """Gives [rows, width], to be passed to the language model as input embeddings."""
        raise NotImplementedError

    def cut(self, pixels: NDArray[np.floating], grid: tuple[int, int]) -> Patches:
        """Pixels past the last whole patch are left out, as a strided convolution does."""
        size, merge = self.patch_size, self.merge_size
        height, width = grid[0] * merge, grid[1] * merge
        if (pixels.shape[0] // size, pixels.shape[1] // size) != (height, width):
            raise ValueError(f"pixels of shape {pixels.shape} do not fill a grid of {grid}")
        blocks = pixels[: height * size, : width * size]
        blocks = blocks.reshape(grid[0], merge, size, grid[1], merge, size, 3)
        values = blocks.transpose(0, 3, 1, 4, 2, 5, 6).reshape(height * width, -1)
        order = np.arange(height * width).reshape(grid[0], merge, grid[1], merge).swapaxes(1, 2)
        embedding = self.patch_embedding
        dtype = embedding.get("scales", embedding.weight).dtype
        dtype = dtype if mx.issubdtype(dtype, mx.floating) else mx.bfloat16
        return Patches(mx.array(values).astype(dtype), *np.divmod(order.flatten(), width))


class Block(nn.Module):
    """A pre-norm layer with biases, as in SigLIP."""

    def __init__(self, width: int, heads: int, hidden: int, activation: str, eps: float) -> None:
        super().__init__()
        self.heads = heads
        self.q_proj, self.k_proj, self.v_proj, self.out_proj = (
            nn.Linear(width, width) for _ in range(4)
        )
        self.norm1, self.norm2 = nn.LayerNorm(width, eps), nn.LayerNorm(width, eps)
        self.mlp = GeluFeedForward(width, hidden, tanh=USES_TANH[activation])

    def run(self, x: mx.array, ops: Ops, rope: Layer = lambda x: x) -> Pieces:
        normed = self.norm1(x)
        projections: tuple[Callable[..., mx.array], ...] = self.q_proj, self.k_proj, self.v_proj
        q, k, v = (project(normed).reshape(len(x), self.heads, -1) for project in projections)
        attended = yield from attend(rope(q), rope(k), v, q.shape[2] ** -0.5, ops)
        x = x + self.out_proj(attended)
        x = x + self.mlp(self.norm2(x))
        yield x
        return x


def run_until(pieces: Pieces, deadline: float = math.inf) -> mx.array | None:
    """The evaluated result, or None if `perf_counter` passed the deadline first."""
    try:
        while True:
            mx.eval(next(pieces))
            if time.perf_counter() >= deadline:
                return None
    except StopIteration as stop:
        features: mx.array = stop.value
        mx.eval(features)
        return features


def attend(q: mx.array, k: mx.array, v: mx.array, scale: float, ops: Ops) -> Pieces:
    """From [patches, heads, size] to [patches, heads * size]. Every patch sees every other."""
    rows, heads, size = q.shape
    if padding := -size % _HEAD_STEP:
        q, k, v = (mx.pad(x, [(0, 0), (0, 0), (0, padding)]) for x in (q, k, v))
    group, parts = max(1, _MOST_SCORES // rows**2), []
    for first in range(0, heads, group):
        own = slice(first, first + group)
        parts.append(ops.attend_whole(q[:, own], k[:, own], v[:, own], [rows], scale))
        yield parts[-1]
    attended = mx.concatenate(parts, axis=1) if len(parts) > 1 else parts[0]
    return attended[..., :size].flatten(1)


def axial_angles(
    first: NDArray[np.int_], second: NDArray[np.int_], head_size: int, base: float
) -> NDArray[np.floating]:
    """[patches, 1, 2, head size / 4]: a rotation for each of a patch's two coordinates."""
    frequencies = base ** -(np.arange(0, head_size // 2, 2) / (head_size // 2))
    angles: NDArray[np.floating] = np.stack([first, second], 1)[:, None, :, None] * frequencies
    return angles


def rope_base(config: Mapping[str, Any], default: float) -> float:
    return float((config.get("rope_parameters") or config).get("rope_theta", default))
