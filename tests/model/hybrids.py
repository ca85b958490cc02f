"""Tiny 8-bit models of mlx-lm's architectures with recurrent layers, built in memory."""

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx.utils import tree_map

from ds4.model.architectures.classes import model_classes
from tests.support.architectures import tiny_config

_DELTA = {
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 16,
    "linear_conv_kernel_dim": 4,
    "full_attention_interval": 2,
}
_EXPERTS = {
    "num_experts": 2,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "shared_expert_intermediate_size": 32,
    "decoder_sparse_step": 1,
    "norm_topk_prob": True,
}
_LFM2 = {"norm_eps": 1e-5, "conv_bias": False, "conv_L_cache": 3, "full_attn_idxs": [1]}
_MAMBA = {"mamba_d_conv": 4, "mamba_d_state": 32, "mamba_n_heads": 4, "mamba_d_head": 32}
_BIASES = {"attention_bias": False, "use_bias": False, "use_conv_bias": True, "mlp_bias": False}
_LATENT = {"kv_lora_rank": 32, "qk_nope_head_dim": 32, "qk_rope_head_dim": 16, "v_head_dim": 32}
_BAILING = _EXPERTS | {
    "num_shared_experts": 1,
    "first_k_dense_replace": 3,
    "layer_group_size": 2,
    "group_norm_size": 2,
    "num_key_value_heads": 4,
}

STACKED = {
    "qwen3_5": _DELTA,
    "qwen3_5_moe": _DELTA | _EXPERTS,
    "qwen3_next": _DELTA | _EXPERTS | {"mlp_only_layers": [], "partial_rotary_factor": 0.5},
    "lfm2": _LFM2
    | {
        "block_dim": 64,
        "block_ff_dim": 64,
        "block_multiple_of": 32,
        "block_ffn_dim_multiplier": 1.0,
        "block_auto_adjust_ff_dim": False,
    },
    "lfm2_moe": _LFM2 | _EXPERTS | {"use_expert_bias": False, "num_dense_layers": 1},
    "mamba": _BIASES | {"state_size": 16, "conv_kernel": 4, "time_step_rank": 4},
    "mamba2": {},
    "nemotron_h": _BIASES
    | {
        "mamba_num_heads": 4,
        "mamba_head_dim": 32,
        "mamba_proj_bias": False,
        "ssm_state_size": 32,
        "conv_kernel": 4,
        "n_groups": 1,
        "layer_norm_epsilon": 1e-5,
        "hybrid_override_pattern": ["M", "*", "-"],
    },
    "granitemoehybrid": _BIASES
    | _MAMBA
    | dict.fromkeys(["embedding_multiplier", "logits_scaling", "residual_multiplier"], 1.0)
    | {"attention_multiplier": 0.2, "mamba_n_groups": 1, "mamba_conv_bias": True}
    | {"layer_types": ["mamba", "attention", "mamba"]},
    "falcon_h1": _MAMBA | {"mamba_d_ssm": 128},
    "jamba": _MAMBA
    | _EXPERTS
    | {"attn_layer_offset": 1, "attn_layer_period": 2, "mamba_expand": 2}
    | {"expert_layer_offset": 1, "expert_layer_period": 2},
    "plamo2": {"hidden_size_per_head": 32, "mamba_d_state": 32, "mamba_num_heads": 4},
    "olmo_hybrid": _DELTA
    | _BIASES
    | {"linear_allow_neg_eigval": True}
    | {"layer_types": ["linear_attention", "full_attention", "linear_attention"]},
    "recurrent_gemma": _BIASES
    | {"conv1d_width": 4, "logits_soft_cap": 30.0, "attention_window_size": 16}
    | {"block_types": ["recurrent", "attention"], "num_key_value_heads": 1},
    "gear": {"layer_types": ["conv_mixer", "full_attention", "conv_mixer"]},
    "bailing_moe_linear": _BAILING,
    "bailing_hybrid": _BAILING
    | _LATENT
    | {"n_group": 1, "topk_group": 1, "routed_scaling_factor": 1.0},
    "bailing_moe_v3": _BAILING | _LATENT | {"q_lora_rank": 32},
    "kimi_linear": _EXPERTS
    | _LATENT
    | {"model_max_length": 4096, "first_k_dense_replace": 3, "num_key_value_heads": 4}
    | {
        "linear_attn_config": {
            "kda_layers": [1, 3],
            "num_heads": 2,
            "head_dim": 32,
            "short_conv_kernel_size": 4,
        }
    },
}
STACKED["kimi_k3"] = STACKED["kimi_linear"]
UNSTACKED = {
    # Its attention layer keeps the convolution's state itself.
    "baichuan_m1": {"sliding_window": 16, "sliding_window_layers": [], "conv_window": 2},
    # Its layers hand each other a second output.
    "rwkv7": {"norm_eps": 1e-5}
    | dict.fromkeys([f"{name}_low_rank_dim" for name in ("a", "v", "gate", "decay")], 8),
}


def build(architecture, **overrides):
    config = tiny_config(architecture, 256) | {"num_hidden_layers": 3}
    config |= (STACKED | UNSTACKED)[architecture] | overrides
    model_class, arguments_class = model_classes(config)
    mx.random.seed(0)
    module = model_class(arguments_class.from_dict(config))
    rng = np.random.default_rng(0)
    # Some weights start as zeros, which would hide a layer's state.
    module.update(
        tree_map(lambda w: w + mx.array(rng.normal(0, 0.1, w.shape), w.dtype), module.parameters())
    )
    nn.quantize(
        module,
        32,
        8,
        class_predicate=lambda _, m: hasattr(m, "to_quantized") and m.weight.shape[-1] % 32 == 0,
    )
    module.eval()
    mx.eval(module.parameters())
    return module
