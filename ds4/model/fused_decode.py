"""Rewires a model so that a decode step takes fewer launches. Long spans run the stock code."""

from collections.abc import Callable
from itertools import pairwise
from typing import Any

import mlx.core as mx
from mlx.nn.layers.base import Module
from mlx.nn.layers.positional_encoding import RoPE
from mlx_lm.models.activations import swiglu
from mlx_lm.models.rope_utils import Llama3RoPE, YarnRoPE

from ds4.kernels.layers import DECODE_ROWS, Heads
from ds4.kernels.ops import Ops
from ds4.model import recognition
from ds4.model.patching import instead, intercept
from ds4.model.projections import Siblings, merge_siblings

_PAIRWISE_ROPES = (RoPE, Llama3RoPE, YarnRoPE)
"""They turn the first `dims` features in pairs, by angles that depend only on the position."""


def fuse_decode(model: Module, ops: Ops) -> None:
    """Merges projections, and takes sums of constants out of norms.

    If the ops have decode kernels, it also routes the layers through them.
    """
    modules = model.modules()
    merged = {id(module): merge_siblings(module) for module in modules}
    for module in modules:
        if (norm := recognition.rms_norm(module)) and norm.weight is not module.weight:
            intercept(module, instead(ops.rms_norm(norm)))
    if not ops.fuses_decode:
        return
    ropes: dict[object, Any] = {}
    for module in modules:
        for child in module.values():
            if isinstance(child, list):
                _fuse_layers(child, ops)
    for module in modules:
        if not (siblings := merged[id(module)]):
            continue
        if attention := recognition.attention(module):
            _fuse_attention(module, attention, siblings[0], ropes, ops)
        elif layers := recognition.gated_mlp(module):
            _fuse_gated_mlp(module, siblings[0].merged, layers[2])


class _FusedLayer:
    """Adds each residual and norms the sum in one op. The second norm is the next layer's first."""

    def __init__(self, layer: recognition.ResidualLayer, ops: Ops) -> None:
        self._layer = layer
        self._norm_input = ops.rms_norm(layer.mixer_norm)
        self._add_mixed = ops.add_norm(layer.mlp_norm)
        self._add_input = ops.add_norm(layer.mixer_norm)
        self._prepared: tuple[mx.array, mx.array] | None = None
        """The output of the layer before, and that output under this layer's first norm."""
        self.following: _FusedLayer | None = None

    def run(
        self, stock: Callable[..., Any], module: Any, x: Any, mask: Any = None, cache: Any = None
    ) -> Any:
        prepared, self._prepared = self._prepared, None
        if x.size > DECODE_ROWS * x.shape[-1]:
            return stock(module, x, mask, cache)
        layer, following = self._layer, self.following
        # The model may change the hidden state between two layers, so its identity is checked.
        normed = prepared[1] if prepared and prepared[0] is x else self._norm_input(x)
        after = layer.output_norms
        term = layer.mixer(normed, mask, cache)
        x, normed = self._add_mixed(x, after[0](term) if after else term)
        term = after[1](layer.mlp(normed)) if after else layer.mlp(normed)
        if following is None:
            return x + term
        following._prepared = following._add_input(x, term)
        return following._prepared[0]


def _fuse_layers(modules: list[Any], ops: Ops) -> None:
    found = [recognition.residual_layer(module) for module in modules]
    layers = [_FusedLayer(layer, ops) if layer else None for layer in found]
    for module, (layer, following) in zip(modules, pairwise([*layers, None]), strict=True):
        if layer:
            layer.following = following
            intercept(module, layer.run)


def _fuse_gated_mlp(module: Module, gate_and_up: Module, down: Module) -> None:
    """Saves no launch, but the Python with which `Siblings` hands out each projection."""

    def run(stock: Callable[..., Any], module: Any, x: Any) -> Any:
        if x.size > DECODE_ROWS * x.shape[-1]:
            return stock(module, x)
        return down(swiglu(*mx.split(gate_and_up(x), 2, -1)))

    intercept(module, run)


def _fuse_attention(
    module: Module,
    attention: recognition.Attention,
    siblings: Siblings,
    ropes: dict[object, Any],
    ops: Ops,
) -> None:
    rope, size = attention.rope, attention.head_size
    query, key, *value = siblings.linears
    if query is not attention.query or key is not attention.key:
        return
    if type(rope) not in _PAIRWISE_ROPES:
        return
    query_width, key_width = query.weight.shape[0], key.weight.shape[0]
    # Layers whose rotations agree are given the same one, so that a step finds its angles once.
    signature = rope.traditional, *rope(mx.ones((1, 1, 1, size)), offset=1000).flatten().tolist()
    prologue = ops.attention_prologue(
        Heads(
            queries=query_width // size // (1 + attention.gated),
            keys=key_width // size,
            size=size,
            gated=attention.gated,
            query_norm=attention.query_norm,
            key_norm=attention.key_norm,
            rope=ropes.setdefault(signature, rope),
            rotated=rope.dims,
            interleaved=rope.traditional,
        )
    )

    def run(
        stock: Callable[..., Any], module: Any, x: Any, mask: Any = None, cache: Any = None
    ) -> Any:
        batch, tokens, _ = x.shape
        if cache is None or batch * tokens > DECODE_ROWS:
            return stock(module, x, mask, cache)
        projected = siblings.merged(x)
        queries, keys, *gates = prologue(projected, cache.offset)
        values = projected[:, :, query_width + key_width :] if value else attention.value(x)
        values = values.reshape(batch, tokens, -1, size).swapaxes(1, 2)
        keys, values = cache.update_and_fetch(keys, values)
        attended = attention.attend(queries, keys, values, cache, mask)
        attended = attended.swapaxes(1, 2).reshape(batch, tokens, -1)
        return attention.output(attended * gates[0] if gates else attended)

    intercept(module, run)
