"""Weights that follow a script while every layer stays live.

The residual stream has two halves. In the first, a token's embedding holds a code for its
successor; no layer writes there, so the code reaches the head at any context length. The layers
mix the context into the second half, which the head adds to the logits as a smaller, random term.
"""

import re

import numpy as np

_EMBEDDINGS = ("embed_tokens.weight", "embeddings.weight")
_WRITERS = ("o_proj", "out_proj", "wo_b", "down_proj", "per_layer_projection")
_CODE_SIZE = 2.0
_WRITE_SIZE = 1.5
# Sharp attention in the later layers amplifies what the first one gathers from far back.
_FIRST_SHARPNESS, _LATER_SHARPNESS = 2.0, 4.0
# Near the log of the vocabulary's size. The scripted token is then far ahead of every other, yet
# far from certain, so its own log-probability shows the context too.
_LIKELY_LOGIT = 5.0
_CERTAIN_LOGIT = 60.0


def layer_weights(shapes: dict, config: dict, rng: np.random.Generator) -> dict:
    """Random values for every parameter. The embedding and the head are replaced later."""
    return {name: _parameter(name, shape, config, rng) for name, shape in shapes.items()}


def write_script(weights, config, successors, certain, rng) -> None:
    """Make the head prefer `successors[token]` after each token."""
    size, half = config["vocab_size"], config["hidden_size"] // 2
    targets = sorted(set(successors))
    codes = np.zeros((size, half))
    codes[targets] = _distinct_codes(len(targets), half, rng)
    context = rng.normal(0, 0.3, (size, half))
    context[targets] = rng.choice([-1.0, 1.0], half) + rng.normal(0, 0.1, (len(targets), half))
    logit = _CERTAIN_LOGIT if certain else _LIKELY_LOGIT
    head = np.hstack([codes * logit / (1.25 * half), context / np.sqrt(half)])
    _write_ends(weights, config, codes[successors], head, rng)


def write_random_head(weights, config, silent, rng) -> None:
    """Spread the probability over all tokens but the `silent` ones."""
    size, half = config["vocab_size"], config["hidden_size"] // 2
    head = np.hstack([np.zeros((size, half)), rng.normal(0, 3 / np.sqrt(half), (size, half))])
    head[silent, :half] = -30 / half
    _write_ends(weights, config, np.ones((size, half)), head, rng)


def _write_ends(weights, config, codes, head, rng) -> None:
    embedding = np.hstack([codes * _CODE_SIZE, rng.normal(0, 0.4, codes.shape)])
    if config["model_type"].startswith("gemma"):
        embedding /= np.sqrt(config["hidden_size"])
    for name in weights:
        if name.endswith(_EMBEDDINGS):
            weights[name] = embedding
        elif name.endswith("lm_head.weight"):
            weights[name] = head


def _distinct_codes(count, width, rng):
    codes = np.empty((0, width))
    while len(codes) < count:
        code = rng.choice([-1.0, 1.0], width)
        if (codes @ code <= width * 0.4).all():
            codes = np.vstack([codes, code])
    return codes


def _parameter(name, shape, config, rng):
    *_, owner, kind = ["", *name.split(".")]
    if kind == "A_log":
        # Slow decay, so that a recurrent state remembers hundreds of tokens.
        return np.log(np.geomspace(0.001, 0.03, shape[0]))
    if kind == "tid2eid":
        experts = np.tile(np.arange(config["n_routed_experts"]), (shape[0], 1))
        return rng.permuted(experts, axis=1)[:, : shape[1]]
    if kind == "layer_scalar":
        return np.full(shape, 0.9)
    if "norm" in owner and kind == "weight":
        return _norm(name, owner, shape, config, rng)
    if owner == "conv1d" and kind == "weight":
        return rng.normal(0, 0.5, shape)
    is_matrix = kind == "weight" and len(shape) > 1
    values = rng.normal(0, shape[-1] ** -0.5 if is_matrix else 0.1, shape)
    if owner in _WRITERS:
        rows = np.moveaxis(values, -2 if is_matrix else -1, 0)
        rows[: config["hidden_size"] // 2] = 0
        # Qwen3.5 gates its attention's output, which halves it.
        attention = 2 if config["model_type"] == "qwen3_5" else 1
        values *= _write_size(config) * (attention if owner in ("o_proj", "wo_b") else 0.6)
    elif owner in ("q_proj", "q_b_proj"):
        values *= _sharpness(name)
    elif owner == "k_proj":
        # Where no norm follows, this makes up for the small context half.
        values *= 2.5
    return values


def _sharpness(name):
    return _FIRST_SHARPNESS if ".layers.0." in name else _LATER_SHARPNESS


def _write_size(config):
    return _WRITE_SIZE / np.sqrt(2 * config["num_hidden_layers"])


def _norm(name, owner, shape, config, rng):
    architecture = config["model_type"]
    scale = rng.uniform(0.9, 1.1, shape)
    if architecture.startswith("gemma") and owner.startswith("post_"):
        # Gemma normalizes what a layer writes, which undoes the size of its projection.
        scale *= 0.35 * _write_size(config)
    elif owner == "q_norm":
        # Gemma 4 does not scale its attention scores.
        scale *= _sharpness(name) / (np.sqrt(shape[0]) if architecture == "gemma4_text" else 1)
    elif ".compressor." in name:
        # Compressed rows then hold their own against the window.
        scale *= 2
    elif owner in ("input_layernorm", "attn_norm") or re.search(r"layers\.\d+\.norm\.", name):
        # Mixers read mostly the context half, since many tokens share one code.
        scale *= np.repeat([0.2, 2.4], shape[0] // 2)
    return scale - 1 if architecture == "gemma3_text" else scale
