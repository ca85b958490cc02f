"""The model's sizes, from config.json as DeepSeek or transformers writes it."""

from dataclasses import dataclass, fields
from typing import Any

MODEL_TYPE = "deepseek_v4"

_SPARSE, _HEAVY = "compressed_sparse_attention", "heavily_compressed_attention"
_WINDOW = "sliding_attention"
_KINDS = {0: _WINDOW, 4: _SPARSE, 128: _HEAVY}
_FIXED = {
    "scoring_func": "sqrtsoftplus",
    "hidden_act": "silu",
    "n_shared_experts": 1,
    "num_key_value_heads": 1,
    "norm_topk_prob": True,
    "tie_word_embeddings": False,
}


@dataclass(frozen=True)
class LayerPlan:
    stride: int
    """Tokens for each compressed row, or 0 in a layer that has only its window."""
    sparse: bool
    """Whether an indexer picks among the compressed rows, whose groups then overlap."""
    hashed: bool
    """Whether a token's id picks its experts."""


@dataclass(frozen=True, kw_only=True)
class ModelArgs:
    """The defaults are those of V4 Flash."""

    plans: tuple[LayerPlan, ...]
    rotated: int
    """How many of a head's last features get rotary positions."""
    window_rope: dict[str, Any]
    compressed_rope: dict[str, Any]
    vocab_size: int = 129280
    hidden_size: int = 4096
    num_attention_heads: int = 64
    head_dim: int = 512
    q_lora_rank: int = 1024
    o_groups: int = 8
    o_lora_rank: int = 1024
    sliding_window: int = 128
    index_n_heads: int = 64
    index_head_dim: int = 128
    index_topk: int = 512
    moe_intermediate_size: int = 2048
    n_routed_experts: int = 256
    num_experts_per_tok: int = 6
    routed_scaling_factor: float = 1.5
    swiglu_limit: float = 10.0
    hc_mult: int = 4
    hc_sinkhorn_iters: int = 20
    hc_eps: float = 1e-6
    rms_norm_eps: float = 1e-6

    @classmethod
    def from_dict(cls, config: dict[str, Any]) -> "ModelArgs":
        config = {key: value for key, value in config.items() if value is not None}
        for key, only in _FIXED.items():
            if config.get(key, only) != only:
                raise ValueError(f"{key} is {config[key]!r}, and only {only!r} is supported")
        share = config.get("partial_rotary_factor", 1 / 8)
        rotated = config.get("qk_rope_head_dim", int(config.get("head_dim", cls.head_dim) * share))
        window_rope, compressed_rope = _ropes(config)
        return cls(
            plans=_plans(config),
            rotated=rotated,
            window_rope=window_rope,
            compressed_rope=compressed_rope,
            **{field.name: config[field.name] for field in fields(cls) if field.name in config},
        )


def _plans(config: dict[str, Any]) -> tuple[LayerPlan, ...]:
    count = config["num_hidden_layers"]
    if "layer_types" in config:
        kinds = config["layer_types"]
    else:
        kinds = [_KINDS.get(ratio, f"ratio {ratio}") for ratio in config["compress_ratios"]]
    # The list may go on for the draft layers, which are not loaded.
    kinds = kinds[:count]
    if len(kinds) < count:
        raise ValueError(f"it gives the attention of {len(kinds)} layers out of {count}")
    strides = {kind: ratio for ratio, kind in _KINDS.items()} | config.get("compress_rates", {})
    if unknown := set(kinds) - set(strides):
        raise ValueError(f"attention of kind {min(unknown)!r} is not supported")
    if "mlp_layer_types" in config:
        hashed = [kind == "hash_moe" for kind in config["mlp_layer_types"]]
    else:
        hashed = [index < config.get("num_hash_layers", 3) for index in range(count)]
    return tuple(
        LayerPlan(strides[kind], kind == _SPARSE, hashed[index]) for index, kind in enumerate(kinds)
    )


def _ropes(config: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    given = config.get("rope_scaling") or config.get("rope_parameters") or {}
    if "main" in given and "compress" in given:
        return given["main"], given["compress"]
    # RoPE scaling applies only to the layers that attend beyond their window.
    return (
        {"rope_theta": config.get("rope_theta", 10000.0)},
        given | {"rope_theta": config.get("compress_rope_theta", 160000.0)},
    )
