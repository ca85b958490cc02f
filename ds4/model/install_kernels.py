"""Makes a loaded mlx-lm model run its dense layers through the ops."""

from collections.abc import Callable
from typing import Any

import mlx.core as mx
from mlx import nn
from mlx.nn.layers.base import Module
from mlx.nn.layers.embedding import Embedding
from mlx.nn.layers.linear import Linear
from mlx.nn.layers.positional_encoding import RoPE
from mlx.nn.layers.quantized import QuantizedEmbedding, QuantizedLinear
from mlx_lm.models.rope_utils import Llama3RoPE

from ds4.kernels.layers import Block, FeedForward, LayerNorm, Matrix, Offset, Quantization, Rotation
from ds4.kernels.ops import Ops
from ds4.model import recognition
from ds4.model.architectures.gelu_mlp import GeluFeedForward
from ds4.model.forward.gated_delta import merge_input_projections
from ds4.model.fused_decode import fuse_decode
from ds4.model.patching import instead, intercept

_Handlers = dict[str, Callable[..., mx.array]]
"""For `intercept`, by the name of the method."""


def install_kernels(model: Module, ops: Ops) -> None:
    """Changes this instance only. Its weights may be lazy, but must be final: the ops share them.

    Ops that beat the model's own modules replace them. Any others get a model that takes fewer
    launches in a decode step.
    """
    merge_input_projections(model)
    if not ops.speeds_up_layers:
        fuse_decode(model, ops)
        return
    # Modules are recognised by their exact class, so all are read before any is changed.
    changes = [(module, _handlers(module, ops)) for module in model.modules()]
    for module, handlers in changes:
        for method, handler in handlers.items():
            intercept(module, handler, method)


def _handlers(module: Module, ops: Ops) -> _Handlers:
    if matrix := _matrix(module):
        linear = instead(ops.linear(matrix))
        if isinstance(module, Embedding | QuantizedEmbedding):
            return {"__call__": instead(ops.embedding(matrix)), "as_linear": linear}
        return {"__call__": linear}
    if type(module) is nn.LayerNorm and "bias" in module:
        layer_norm = LayerNorm(module.weight, module.bias, module.eps)
        return {"__call__": instead(ops.layer_norm(layer_norm))}
    if norm := recognition.rms_norm(module):
        return {"__call__": instead(ops.rms_norm(norm))}
    if rotation := _rotation(module):
        rope = ops.rope(rotation)
        return {"__call__": lambda _stock, _module, x, offset=0: rope(x, offset)}
    if feed_forward := _feed_forward(module):
        return {"__call__": instead(ops.feed_forward(feed_forward))}
    if block := _block(module, ops):
        return {"__call__": block}
    return {}


def _matrix(module: Any) -> Matrix | None:
    if type(module) in (Linear, Embedding):
        return Matrix(module.weight, bias=module.get("bias"))
    if type(module) in (QuantizedLinear, QuantizedEmbedding) and module.mode == "affine":
        packing = Quantization(module.scales, module.biases, module.group_size, module.bits)
        return Matrix(module.weight, packing, module.get("bias"))
    return None


def _rotation(module: Any) -> Rotation | None:
    if type(module) is RoPE:
        periods = module.base ** (mx.arange(0, module.dims, 2) / module.dims)
        return Rotation(periods, module.traditional, module.scale)
    if type(module) is Llama3RoPE:
        return Rotation(module._freqs, module.traditional)
    return None


def _feed_forward(module: Any) -> FeedForward | None:
    if layers := recognition.gated_mlp(module):
        gate, up, down = map(_matrix, layers)
        return FeedForward(gate, up, down) if gate and up and down else None
    if type(module) is GeluFeedForward:
        gate, up, down = (_matrix(module.get(f"{name}_proj")) for name in ("gate", "up", "down"))
        if up and down and (gate or "gate_proj" not in module):
            return FeedForward(gate, up, down, "gelu_tanh" if module.tanh else "gelu")
    return None


def _block(module: Any, ops: Ops) -> Callable[..., mx.array] | None:
    """Each op has a fixed cost that rivals a small layer's work, so a block runs as only two."""
    layer = recognition.residual_layer(module)
    attention = recognition.attention(layer.mixer) if layer else None
    if layer is None or attention is None or attention.gated or layer.output_norms:
        return None
    parts: dict[str, Any] = {
        "attention_norm": layer.mixer_norm,
        "query": _matrix(attention.query),
        "key": _matrix(attention.key),
        "value": _matrix(attention.value),
        "rotation": _rotation(attention.rope),
        "output": _matrix(attention.output),
        "feed_forward_norm": layer.mlp_norm,
        "feed_forward": _feed_forward(layer.mlp),
    }
    if not all(parts.values()):
        return None
    block = Block(
        head_size=attention.head_size,
        query_norm=attention.query_norm,
        key_norm=attention.key_norm,
        **parts,
    )
    start, end = ops.block_start(block), ops.block_end(block)

    def run(_stock: Any, _module: Any, x: mx.array, mask: Any = None, cache: Any = None) -> Any:
        offset: Offset = 0 if cache is None else cache.offset
        queries, keys, values = start(x, offset)
        if cache is not None:
            keys, values = cache.update_and_fetch(keys, values)
        return end(x, attention.attend(queries, keys, values, cache, mask))

    return run
