"""Gemma 4's tower, which takes an image whole and averages squares of its patches."""

from typing import Any, ClassVar

import mlx.core as mx
from mlx import nn

from ds4.kernels.layers import Layer
from ds4.kernels.ops import Ops
from ds4.model.architectures.gelu_mlp import USES_TANH
from ds4.model.architectures.towers.tower import (
    Patches,
    Pieces,
    Tower,
    attend,
    axial_angles,
    rope_base,
)
from ds4.model.forward.images import Splicing, cos_and_sin, rotate

MODEL_TYPES = ("gemma4",)

_LIMITS = ("input_min", "input_max", "output_min", "output_max")


class _ClippedLinear(nn.Module):
    """The smaller models were trained with limits on each projection's input and output."""

    def __init__(self, inputs: int, outputs: int, clips: bool) -> None:
        super().__init__()
        self.linear = nn.Linear(inputs, outputs, bias=False)
        for name in _LIMITS if clips else ():
            self[name] = mx.array(0.0)

    def __call__(self, x: mx.array) -> mx.array:
        if "input_min" not in self:
            return self.linear(x)
        limits = [self[name].astype(x.dtype) for name in _LIMITS]
        return mx.clip(self.linear(mx.clip(x, *limits[:2])), *limits[2:])


class _Layer(nn.Module):
    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__()
        width, hidden = config["hidden_size"], config["intermediate_size"]
        self.size, self.eps = config["head_dim"], config["rms_norm_eps"]
        self.tanh = USES_TANH[config["hidden_activation"]]
        inner, clips = config["num_attention_heads"] * self.size, config["use_clipped_linears"]
        self.q_proj, self.k_proj, self.v_proj = (_ClippedLinear(width, inner, clips) for _ in "qkv")
        self.o_proj = _ClippedLinear(inner, width, clips)
        self.gate_proj, self.up_proj = (_ClippedLinear(width, hidden, clips) for _ in range(2))
        self.down_proj = _ClippedLinear(hidden, width, clips)
        self.q_norm, self.k_norm = nn.RMSNorm(self.size, self.eps), nn.RMSNorm(self.size, self.eps)
        for name in ("input", "post_attention", "pre_feedforward", "post_feedforward"):
            self[f"{name}_layernorm"] = nn.RMSNorm(width, self.eps)

    def run(self, x: mx.array, ops: Ops, rope: Layer) -> Pieces:
        normed = self.input_layernorm(x)
        projections = self.q_proj, self.k_proj, self.v_proj
        q, k, v = (project(normed).reshape(len(x), -1, self.size) for project in projections)
        q, k, v = rope(self.q_norm(q)), rope(self.k_norm(k)), mx.fast.rms_norm(v, None, self.eps)
        x = x + self.post_attention_layernorm(self.o_proj((yield from attend(q, k, v, 1.0, ops))))
        normed = self.pre_feedforward_layernorm(x)
        gate = (nn.gelu_approx if self.tanh else nn.gelu)(self.gate_proj(normed))
        x = x + self.post_feedforward_layernorm(self.down_proj(gate * self.up_proj(normed)))
        yield x
        return x


class GemmaTower(Tower):
    family = "gemma4"
    prefix = r"(model\.)?(vision_tower|embed_vision)\."
    renames: ClassVar = {
        r"^(encoder|patch_embedder)\.|(self_attn|mlp)\.": "",
        "^input_proj": "patch_embedding",
    }
    mean_and_deviation = (0.0, 1.0)

    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__()
        own, text = {"use_clipped_linears": False} | config["vision_config"], config["text_config"]
        width = own["hidden_size"]
        self.patch_size, self.merge_size = own["patch_size"], own["pooling_kernel_size"]
        self.head_size, self.eps = own["head_dim"], own["rms_norm_eps"]
        self.clips, self.rope_base = own["use_clipped_linears"], rope_base(own, 100.0)
        self.pad_token = text.get("pad_token_id") or 0
        self.bidirectional = text.get("use_bidirectional_attention") == "vision"
        self.text_scale = text["hidden_size"] ** 0.5
        self.patch_embedding = nn.Linear(3 * self.patch_size**2, width, bias=False)
        self.position_embedding_table = mx.zeros((2, own["position_embedding_size"], width))
        self.layers = [_Layer(own) for _ in range(own["num_hidden_layers"])]
        if own.get("standardize"):
            self.std_bias, self.std_scale = mx.zeros(width), mx.ones(width)
        self.embedding_projection = nn.Linear(width, text["hidden_size"], bias=False)

    def sanitize(self, weights: dict[str, mx.array]) -> dict[str, mx.array]:
        return {
            name: array
            for name, array in weights.items()
            if self.clips or not name.endswith(_LIMITS)
        }

    def splicing(self, trunk: Any) -> Splicing:
        return Splicing(
            embed=trunk.embed_tokens, pad_token=self.pad_token, bidirectional=self.bidirectional
        )

    def encode(self, patches: Patches, ops: Ops) -> Pieces:
        table = self.position_embedding_table
        x = self.patch_embedding(2 * patches.values - 1)
        x = x + (table[0][mx.array(patches.across)] + table[1][mx.array(patches.down)])
        angles = axial_angles(patches.across, patches.down, self.head_size, self.rope_base)
        cos, sin = cos_and_sin(angles)

        def rope(heads: mx.array) -> mx.array:
            return rotate(mx.unflatten(heads, -1, (2, -1)), cos, sin).flatten(-2)

        for layer in self.layers:
            x = yield from layer.run(x, ops, rope)
        # The scaled averages can overflow float16.
        squares = mx.unflatten(x.astype(mx.float32), 0, (-1, self.merge_size**2))
        pooled = squares.mean(axis=1) * x.shape[1] ** 0.5
        if "std_bias" in self:
            pooled = (pooled - self.std_bias) * self.std_scale
        normed = mx.fast.rms_norm(pooled, None, self.eps).astype(x.dtype)
        # mlx-lm multiplies all input embeddings by the scale that is meant for tokens.
        features: mx.array = self.embedding_projection(normed) / self.text_scale
        return features
