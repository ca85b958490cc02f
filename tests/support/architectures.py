"""The configs of the tiny models. Sizes are multiples of 32, as quantizing and Metal need."""

WINDOW = 16

_COMMON = {
    "hidden_size": 64,
    "num_hidden_layers": 2,
    "intermediate_size": 64,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "rms_norm_eps": 1e-6,
    "max_position_embeddings": 131072,
    "rope_theta": 10000.0,
    "tie_word_embeddings": False,
}
_EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 32, "norm_topk_prob": True}
_WINDOWED = {"num_hidden_layers": 4, "sliding_window": WINDOW, "sliding_window_pattern": 2}

_SPECIFIC = {
    "llama": {},
    "qwen3": {},
    "qwen3_moe": {**_EXPERTS, "num_experts": 4, "decoder_sparse_step": 1, "mlp_only_layers": []},
    "qwen3_5": {
        "num_hidden_layers": 4,
        "full_attention_interval": 2,
        "linear_num_key_heads": 1,
        "linear_num_value_heads": 2,
        "linear_key_head_dim": 32,
        "linear_value_head_dim": 32,
        "linear_conv_kernel_dim": 4,
        "rope_parameters": {"type": "default", "rope_theta": 10000.0, "partial_rotary_factor": 0.5},
    },
    "gemma3_text": {**_WINDOWED, "query_pre_attn_scalar": 32},
    "gemma4_text": {
        **_WINDOWED,
        "num_kv_shared_layers": 2,
        "global_head_dim": 64,
        "hidden_size_per_layer_input": 32,
        "final_logit_softcapping": 100.0,
    },
    "gpt_oss": {**_WINDOWED, "num_local_experts": 4, "num_experts_per_tok": 2},
    "deepseek_v3": {
        **_EXPERTS,
        "num_key_value_heads": 4,
        "n_routed_experts": 4,
        "n_shared_experts": 1,
        "n_group": 1,
        "topk_group": 1,
        "first_k_dense_replace": 1,
        "q_lora_rank": 32,
        "kv_lora_rank": 32,
        "qk_rope_head_dim": 16,
        "qk_nope_head_dim": 32,
        "v_head_dim": 32,
        "rope_scaling": None,
    },
    "deepseek_v4": {
        **_EXPERTS,
        "num_hidden_layers": 3,
        "layer_types": [
            "sliding_attention",
            "compressed_sparse_attention",
            "heavily_compressed_attention",
        ],
        "compress_rates": {"compressed_sparse_attention": 4, "heavily_compressed_attention": 12},
        "mlp_layer_types": ["hash_moe", "moe", "moe"],
        "num_key_value_heads": 1,
        "n_routed_experts": 4,
        "sliding_window": WINDOW,
        "q_lora_rank": 32,
        "o_groups": 2,
        "o_lora_rank": 32,
        "qk_rope_head_dim": 8,
        # With few heads, rows would tie at a score of zero.
        "index_n_heads": 16,
        "index_head_dim": 32,
        "index_topk": 4,
        "hc_sinkhorn_iters": 3,
    },
    "mamba2": {
        "num_heads": 4,
        "state_size": 32,
        "n_groups": 1,
        "conv_kernel": 4,
        "layer_norm_epsilon": 1e-6,
        "use_bias": False,
        "use_conv_bias": True,
        "time_step_limit": [0.0, 100.0],
        "time_step_rank": "auto",
    },
}

ARCHITECTURES = tuple(_SPECIFIC)
CACHE_KINDS = {"plain": "qwen3", "window": "gemma3_text", "recurrent": "qwen3_5"}


def tiny_config(architecture: str, vocabulary_size: int) -> dict:
    """An architecture not listed here gets the common sizes, and needs overrides for the rest."""
    config = {"model_type": architecture, "vocab_size": vocabulary_size, **_COMMON}
    if architecture == "gemma4_text":
        config["vocab_size_per_layer_input"] = vocabulary_size
    return config | _SPECIFIC.get(architecture, {})
