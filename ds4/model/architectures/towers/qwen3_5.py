"""The tower of Qwen3.5 and its successors, which takes an image of any shape whole."""

import math
from itertools import product
from typing import Any, ClassVar

import mlx.core as mx
import numpy as np
from mlx import nn

from ds4.kernels.ops import Ops
from ds4.model.architectures.gelu_mlp import GeluFeedForward
from ds4.model.architectures.towers.tower import (
    Block,
    Patches,
    Pieces,
    Tower,
    axial_angles,
    rope_base,
)
from ds4.model.forward.images import Splicing, cos_and_sin, rotate

MODEL_TYPES = ("qwen3_5", "qwen3_5_moe")

_EPS = 1e-6


class QwenTower(Tower):
    family = "qwen3_5"
    prefix = r"(model\.(language_model\.)?visual|vision_tower)\."
    renames: ClassVar = {
        r"^patch_embed\.proj": "patch_embedding",
        r"attn\.proj": "out_proj",
        r"^merger\.norm": "merger_norm",
        "linear_fc1": "up_proj",
        "linear_fc2": "down_proj",
    }

    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__()
        own = config["vision_config"]
        width, heads = own["hidden_size"], own["num_heads"]
        self.patch_size, self.merge_size = own["patch_size"], own["spatial_merge_size"]
        self.frames, self.head_size = own["temporal_patch_size"], width // heads
        self.side = math.isqrt(own["num_position_embeddings"])
        self.rope_base = rope_base(own, 10000.0)
        text_rope = config["text_config"].get("rope_parameters") or {}
        self._sections = tuple(text_rope.get("mrope_section", (11, 11, 10)))
        self.patch_embedding = nn.Linear(3 * self.frames * self.patch_size**2, width)
        self.pos_embed = nn.Embedding(self.side**2, width)
        self.blocks = [
            Block(width, heads, own["intermediate_size"], own["hidden_act"], _EPS)
            for _ in range(own["depth"])
        ]
        merged = width * self.merge_size**2
        self.merger_norm = nn.LayerNorm(width, _EPS)
        self.merger = GeluFeedForward(merged, merged, tanh=False)
        self.merger.down_proj = nn.Linear(merged, own["out_hidden_size"])

    def sanitize(self, weights: dict[str, mx.array]) -> dict[str, mx.array]:
        for name in [name for name in weights if ".attn.qkv." in name]:
            for letter, part in zip("qkv", mx.split(weights.pop(name), 3), strict=True):
                weights[name.replace("attn.qkv", f"{letter}_proj")] = part
        kernel = weights["patch_embedding.weight"]
        if kernel.shape[-1] != 3:
            kernel = kernel.reshape(len(kernel), 3, -1).swapaxes(1, 2)
        return weights | {"patch_embedding.weight": kernel.flatten(1)}

    def splicing(self, trunk: Any) -> Splicing:
        rope = next(layer.self_attn.rope for layer in trunk.layers if "self_attn" in layer)
        if (periods := getattr(rope, "_freqs", None)) is None:
            periods = rope.base ** (np.arange(0, rope.dims, 2) / rope.dims) / rope.scale
        # The pairs take turns between time, down and across, until those two have their share.
        axes = np.zeros(len(periods), int)
        for axis in (1, 2):
            axes[axis : 3 * self._sections[axis] : 3] = axis
        frequencies = (axes == np.arange(3)[:, None]) / np.array(periods)
        return Splicing(embed=trunk.embed_tokens, frequencies=frequencies.astype(np.float32))

    def encode(self, patches: Patches, ops: Ops) -> Pieces:
        # A still image is a clip of equal frames.
        x = self.patch_embedding(mx.tile(patches.values, (1, self.frames)))
        x = x + self._places(patches).astype(x.dtype)
        angles = axial_angles(patches.down, patches.across, self.head_size, self.rope_base)
        cos, sin = cos_and_sin(angles.reshape(len(x), 1, -1))
        for block in self.blocks:
            x = yield from block.run(x, ops, lambda heads: rotate(heads, cos, sin))
        return self.merger(self.merger_norm(x).reshape(len(x) // self.merge_size**2, -1))

    def _places(self, patches: Patches) -> mx.array:
        """The square table of position embeddings, stretched bilinearly from corner to corner."""
        taps = []
        for places in (patches.down, patches.across):
            exact = places * (self.side - 1) / max(places.max(), 1)
            below = exact.astype(int)
            above = np.minimum(below + 1, self.side - 1)
            taps.append([(below, 1 - exact + below), (above, exact - below)])
        total = mx.array(0.0)
        for (down, down_share), (across, across_share) in product(*taps):
            rows = self.pos_embed(mx.array(down * self.side + across, mx.uint32))
            total = total + rows * mx.array(down_share * across_share, mx.float32)[:, None]
        return total
