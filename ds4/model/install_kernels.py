"""Makes a loaded mlx-lm model run its dense layers through the ops."""

import sys
from collections.abc import Callable
from functools import cache
from typing import Any

import mlx.core as mx
from mlx.nn.layers.base import Module
from mlx.nn.layers.embedding import Embedding
from mlx.nn.layers.linear import Linear
from mlx.nn.layers.normalization import RMSNorm
from mlx.nn.layers.positional_encoding import RoPE
from mlx.nn.layers.quantized import QuantizedEmbedding, QuantizedLinear
from mlx_lm.models import activations, llama, qwen2, qwen3
from mlx_lm.models.rope_utils import Llama3RoPE

from ds4.kernels.layers import Block, FeedForward, Matrix, Norm, Offset, Quantization, Rotation
from ds4.kernels.ops import Ops
from ds4.model.projections import merge_siblings

_LLAMA_STYLE_BLOCKS = (llama.TransformerBlock, qwen2.TransformerBlock, qwen3.TransformerBlock)

_Methods = dict[str, Callable[..., mx.array]]


def install_kernels(model: Module, ops: Ops) -> None:
    """Changes this instance only. Its weights are shared with the ops, and must be final."""
    if not ops.speeds_up_layers:
        for module in model.modules():
            merge_siblings(module)
        return
    # Modules are recognised by their exact class, so all are read before any is changed.
    changes = [(module, _tuned_methods(module, ops)) for module in model.modules()]
    for module, methods in changes:
        if methods:
            vars(module).update(methods)
            stock: type = type(module)
            module.__class__ = _calling_instance(stock)


@cache
def _calling_instance(stock: type) -> type:
    """Python looks `__call__` up on the class, so this subclass hands it to the instance."""

    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        return self.tuned_call(*args, **kwargs)

    return type(stock.__name__, (stock,), {"__call__": call, "__module__": stock.__module__})


def _tuned_methods(module: Module, ops: Ops) -> _Methods:
    if matrix := _matrix(module):
        if isinstance(module, Embedding | QuantizedEmbedding):
            return {"tuned_call": ops.embedding(matrix), "as_linear": ops.linear(matrix)}
        return {"tuned_call": ops.linear(matrix)}
    if norm := _norm(module):
        return {"tuned_call": ops.rms_norm(norm)}
    if rotation := _rotation(module):
        rope = ops.rope(rotation)
        return {"tuned_call": lambda x, offset=0: rope(x, offset)}
    if feed_forward := _feed_forward(module):
        return {"tuned_call": ops.swiglu(feed_forward)}
    if block := _block(module):
        return {"tuned_call": _fused_block(module, block, ops)}
    return {}


def _fused_block(module: Module, block: Block, ops: Ops) -> Callable[..., mx.array]:
    """Each op has a fixed cost that rivals a small layer's work, so a block runs as few."""
    start, end = ops.block_start(block), ops.block_end(block)
    scale = module.self_attn.scale
    source = sys.modules[type(module).__module__]

    def run(x: mx.array, mask: Any = None, cache: Any = None) -> mx.array:
        offset: Offset = 0 if cache is None else cache.offset
        queries, keys, values = start(x, offset)
        if cache is not None:
            keys, values = cache.update_and_fetch(keys, values)
        # Looked up at each call, as the stock block does, because the runner rebinds it.
        attend = source.scaled_dot_product_attention
        return end(x, attend(queries, keys, values, cache=cache, scale=scale, mask=mask))

    return run


def _matrix(module: Any) -> Matrix | None:
    if type(module) in (Linear, Embedding):
        return Matrix(module.weight, bias=module.get("bias"))
    if type(module) in (QuantizedLinear, QuantizedEmbedding) and module.mode == "affine":
        packing = Quantization(module.scales, module.biases, module.group_size, module.bits)
        return Matrix(module.weight, packing, module.get("bias"))
    return None


def _norm(module: Any) -> Norm | None:
    return Norm(module.weight, module.eps) if type(module) is RMSNorm else None


def _rotation(module: Any) -> Rotation | None:
    if type(module) is RoPE:
        periods = module.base ** (mx.arange(0, module.dims, 2) / module.dims)
        return Rotation(periods, module.traditional, module.scale)
    if type(module) is Llama3RoPE:
        return Rotation(module._freqs, module.traditional)
    return None


def _feed_forward(module: Any) -> FeedForward | None:
    """Dozens of architectures have a class of their own with the very code of Llama's MLP."""
    call: Any = vars(type(module)).get("__call__")
    code, known = getattr(call, "__code__", None), llama.MLP.__call__.__code__
    if code is None or (code.co_code, code.co_names) != (known.co_code, known.co_names):
        return None
    if call.__globals__.get("swiglu") is not activations.swiglu:
        return None
    gate, up, down = map(_matrix, (module.gate_proj, module.up_proj, module.down_proj))
    return FeedForward(gate, up, down) if gate and up and down else None


def _block(module: Any) -> Block | None:
    if type(module) not in _LLAMA_STYLE_BLOCKS:
        return None
    attention = module.self_attn
    parts: dict[str, Any] = {
        "attention_norm": _norm(module.input_layernorm),
        "query": _matrix(attention.q_proj),
        "key": _matrix(attention.k_proj),
        "value": _matrix(attention.v_proj),
        "rotation": _rotation(attention.rope),
        "output": _matrix(attention.o_proj),
        "feed_forward_norm": _norm(module.post_attention_layernorm),
        "feed_forward": _feed_forward(module.mlp),
    }
    if not all(parts.values()):
        return None
    return Block(
        head_size=attention.q_proj.weight.shape[0] // attention.n_heads,
        query_norm=_norm(attention.get("q_norm")),
        key_norm=_norm(attention.get("k_norm")),
        **parts,
    )
