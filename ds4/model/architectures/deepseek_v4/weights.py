"""Converts each layout in which V4 is published to this model's parameters.

The names here are those of mlx-community's conversions, whose configs list modules by name.
"""

import re

import mlx.core as mx

from ds4.model.architectures.deepseek_v4.config import ModelArgs
from ds4.model.architectures.experts import Weights, stack_experts

_RENAMES = (
    (r"^model\.", ""),
    # transformers
    (r"\.self_attn\.", ".attn."),
    (r"\.mlp\.", ".ffn."),
    (r"\.input_layernorm\.", ".attn_norm."),
    (r"\.post_attention_layernorm\.", ".ffn_norm."),
    (r"\.compressor\.indexer\.(?:scorer\.)?(weights_proj|q_b_proj)\.", r".indexer.\1."),
    (r"\.compressor\.indexer\.", ".indexer.compressor."),
    (r"\.compressor\.kv_norm\.", ".compressor.norm."),
    (r"\.compressor\.gate_proj\.", ".compressor.wgate."),
    (r"\.position_bias$", ".ape"),
    (r"\.([qo])_([ab])_proj\.", r".w\1_\2."),
    (r"\.kv_proj\.", ".wkv."),
    (r"\.q_a_norm\.", ".q_norm."),
    (r"\.sinks$", ".attn_sink"),
    (r"\.weight_scale_inv$", ".scale"),
    (r"^hc_head\.hc_", "hc_head."),
    (r"\.experts\.(gate_up_proj|down_proj)$", r".switch_mlp.\1.weight"),
    # When transformers saves under DeepSeek's names, it also shortens the attention's kv_norm.
    (r"\.attn\.norm\.", ".attn.kv_norm."),
    # DeepSeek
    (r"^embed\.", "embed_tokens."),
    (r"^head\.", "lm_head."),
    (r"^hc_head_", "hc_head."),
    (r"\.hc_(attn|ffn)[._]", r".\1_hc."),
    (r"\.gate\.bias$", ".gate.e_score_correction_bias"),
    (r"\.w1\.", ".gate_proj."),
    (r"\.w2\.", ".down_proj."),
    (r"\.w3\.", ".up_proj."),
    (r"\.ffn\.experts\.(?=\D)", ".ffn.switch_mlp."),
    (r"^(?!lm_head\.)", "model."),
)
_LAYER = re.compile(r"model\.layers\.(\d+)\.")
_PRECISE = re.compile(r"_hc\.|\.hc_head\.|\.ape$|\.attn_sink$|\.ffn\.gate\.")
_FP8_BLOCK = 128
_MX_GROUP = 32


def convert(stored: Weights, args: ModelArgs) -> Weights:
    renamed = {_rename(name): array for name, array in stored.items()}
    weights = {name: array for name, array in renamed.items() if not _is_draft(name, args)}
    weights = stack_experts(weights, args.n_routed_experts)
    for name in list(weights):
        owner, _, kind = name.rpartition(".")
        if kind == "scale" and f"{owner}.weight" in weights:
            weights |= _unblock(owner, weights[f"{owner}.weight"], weights.pop(name))
    for name in list(weights):
        if ".gate_up_proj." in name:
            halves = mx.split(weights.pop(name), 2, axis=1)
            for part, half in zip(("gate", "up"), halves, strict=True):
                weights[name.replace("gate_up", part)] = mx.contiguous(half)
        elif ".wo_a." in name:
            weights[name] = weights[name].reshape(args.o_groups, args.o_lora_rank, -1)
    dtype = _working_type(weights)
    return {name: _cast(name, array, dtype) for name, array in weights.items()}


def _rename(name: str) -> str:
    for pattern, replacement in _RENAMES:
        name = re.sub(pattern, replacement, name)
    return name


def _is_draft(name: str, args: ModelArgs) -> bool:
    layer = _LAYER.match(name)
    return int(layer[1]) >= len(args.plans) if layer else name.startswith("model.mtp.")


def _unblock(owner: str, codes: mx.array, scales: mx.array) -> Weights:
    """Relabels DeepSeek's FP4 as MLX's mxfp4, or its FP8 as mxfp8. No value changes."""
    rows, columns = codes.shape[-2:]
    is_fp4 = scales.shape[-2:] == (rows, 2 * columns // _MX_GROUP)
    if not is_fp4:
        scales = mx.repeat(scales, _FP8_BLOCK, axis=-2)[..., :rows, :]
        scales = mx.repeat(scales, _FP8_BLOCK // _MX_GROUP, axis=-1)[..., : columns // _MX_GROUP]
    if scales.dtype != mx.uint8:
        scales = _exponents(owner, scales)
    return {f"{owner}.weight": codes.view(mx.uint32), f"{owner}.scales": mx.contiguous(scales)}


def _exponents(owner: str, scales: mx.array) -> mx.array:
    bits = scales.astype(mx.float32).view(mx.uint32)
    if mx.any(bits & 0x807FFFFF).item():
        raise ValueError(f"the scales of {owner} are not powers of two, as DeepSeek's are")
    return (bits >> 23).astype(mx.uint8)


def _working_type(weights: Weights) -> mx.Dtype:
    for kind in ("weight", "scales"):
        array = weights.get(f"model.embed_tokens.{kind}")
        if array is not None and mx.issubdtype(array.dtype, mx.floating):
            return array.dtype
    return mx.bfloat16


def _cast(name: str, array: mx.array, dtype: mx.Dtype) -> mx.array:
    """Casts to the working type, as one float32 norm would widen all later layers and caches."""
    if name.endswith(".tid2eid"):
        return array.astype(mx.int32)
    if not mx.issubdtype(array.dtype, mx.floating):
        return array
    return array.astype(mx.float32 if _PRECISE.search(name) else dtype)
