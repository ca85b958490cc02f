"""A tiny DeepSeek V4 in transformers, and the config of the real V4 Flash."""

import numpy as np

from tests.support.oracles import require_torch

FLASH = {
    "model_type": "deepseek_v4",
    "vocab_size": 129280,
    "hidden_size": 4096,
    "num_hidden_layers": 43,
    "num_attention_heads": 64,
    "num_key_value_heads": 1,
    "head_dim": 512,
    "qk_rope_head_dim": 64,
    "q_lora_rank": 1024,
    "o_lora_rank": 1024,
    "o_groups": 8,
    "sliding_window": 128,
    "compress_ratios": [0, 0, *[4, 128] * 20, 4, 0],
    "index_n_heads": 64,
    "index_head_dim": 128,
    "index_topk": 512,
    "n_routed_experts": 256,
    "num_experts_per_tok": 6,
    "moe_intermediate_size": 2048,
    "num_hash_layers": 3,
    "num_nextn_predict_layers": 1,
    "max_position_embeddings": 1048576,
    "rope_theta": 10000,
    "compress_rope_theta": 160000,
    "rope_scaling": {
        "type": "yarn",
        "factor": 16,
        "original_max_position_embeddings": 65536,
        "beta_fast": 32,
        "beta_slow": 1,
    },
}

SMALL = FLASH | {
    "vocab_size": 96,
    "hidden_size": 64,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "head_dim": 32,
    "qk_rope_head_dim": 16,
    "q_lora_rank": 32,
    "o_lora_rank": 32,
    "o_groups": 2,
    "sliding_window": 10,
    "compress_ratios": [0, 4, 128, 4, 0],
    "index_n_heads": 24,
    "index_head_dim": 64,
    "index_topk": 6,
    "n_routed_experts": 6,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 64,
    "num_hash_layers": 2,
    "hc_sinkhorn_iters": 4,
    # Low enough to bite.
    "swiglu_limit": 1.0,
    "max_position_embeddings": 4096,
    "rope_scaling": FLASH["rope_scaling"] | {"original_max_position_embeddings": 256},
}
"""In DeepSeek's spelling, with every kind of layer at its real compression."""


def build_oracle():
    """`SMALL` in transformers, with no parameter left at a value that would hide a mistake."""
    torch = require_torch()
    from transformers import DeepseekV4Config, DeepseekV4ForCausalLM

    # Its threads spin on a busy machine, and gain nothing at this size.
    torch.set_num_threads(1)
    options = {key: value for key, value in SMALL.items() if key != "model_type"}
    options["rope_scaling"] = dict(options["rope_scaling"])
    model = DeepseekV4ForCausalLM(DeepseekV4Config(**options)).eval()
    rng = np.random.default_rng(0)
    for name, tensor in model.state_dict().items():
        tensor.copy_(torch.from_numpy(_values(name, tuple(tensor.shape), rng)))
    return model


def oracle_logits(model, tokens) -> np.ndarray:
    torch = require_torch()
    with torch.no_grad():
        return model(torch.tensor([tokens]), use_cache=False).logits[0].numpy()


def _values(name, shape, rng):
    if name.endswith("tid2eid"):
        return rng.random((shape[0], SMALL["n_routed_experts"])).argsort()[:, : shape[1]].copy()
    if "norm" in name or name.endswith("scale"):
        return rng.uniform(0.5, 1.5, shape)
    if len(shape) == 1 or name.endswith(("position_bias", "embed_tokens.weight")):
        return rng.normal(0, 0.1 if "correction" in name else 1, shape)
    return rng.normal(0, shape[-1] ** -0.5, shape)
