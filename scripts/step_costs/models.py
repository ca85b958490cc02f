"""Real layer structures at small widths. A step's launches do not depend on the widths."""

from contextlib import redirect_stdout
from pathlib import Path

from tests.support.tiny import build_model

STATE_HEADS, STATE_SIDE = 4, 64
"""One sequence's recurrent state in one layer is [STATE_HEADS, STATE_SIDE, STATE_SIDE]."""

_DEEP = {"num_hidden_layers": 8, "head_dim": 64}
_RECURRENT = {
    "full_attention_interval": 4,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": STATE_HEADS,
    "linear_key_head_dim": STATE_SIDE,
    "linear_value_head_dim": STATE_SIDE,
    "linear_conv_kernel_dim": 4,
}

MODELS = {
    "qwen3_5": {
        **_DEEP,
        **_RECURRENT,
        "num_hidden_layers": 32,
        "tie_word_embeddings": True,
        "rope_parameters": {"type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25},
    },
    "qwen3": _DEEP,
    "gemma3_text": {**_DEEP, "sliding_window": 128, "sliding_window_pattern": 4},
    "qwen3_moe": {**_DEEP, "num_experts": 8},
    "qwen3_next": {
        **_DEEP,
        **_RECURRENT,
        "num_experts": 8,
        "num_experts_per_tok": 2,
        "decoder_sparse_step": 1,
        "mlp_only_layers": [],
        "moe_intermediate_size": 32,
        "shared_expert_intermediate_size": 32,
        "partial_rotary_factor": 0.25,
    },
    "lfm2": {
        "num_hidden_layers": 8,
        "hidden_size": 128,
        "layer_types": ["conv", "conv", "conv", "full_attention"] * 2,
        "full_attn_idxs": [3, 7],
        "norm_eps": 1e-5,
        "conv_bias": False,
        "conv_L_cache": 3,
        "block_dim": 128,
        "block_ff_dim": 64,
        "block_multiple_of": 32,
        "block_ffn_dim_multiplier": 1.0,
        "block_auto_adjust_ff_dim": False,
    },
}


def build(name: str, parent: Path) -> Path:
    """Write the model in 4 bits and bfloat16, as most are on a Mac, and return its folder."""
    options = {"script": None, "dtype": "bfloat16", "bits": 4, "config": MODELS[name]}
    with redirect_stdout(None):  # mlx-lm prints a line when it quantizes.
        return build_model(parent / name, name, **options).path


def recurrent_layers(name: str) -> int:
    """How many of the model's layers hold a gated delta state."""
    config = MODELS[name]
    return config["num_hidden_layers"] * 3 // 4 if "linear_num_key_heads" in config else 0
