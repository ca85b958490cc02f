"""Tiny draft heads for the tiny models, saved as their makers publish them.

    build_mtp(folder, target)       for a qwen3_5 model
    build_dflash(folder, target)    for any

With `scripted`, a head knows the target's script in part, so that greedy drafts are right at
first and then wrong. `weights.py` explains the codes that this relies on. Otherwise every weight
is random, which suits a comparison with another implementation.
"""

import json
from pathlib import Path

import mlx.core as mx
import numpy as np

from ds4.model.source.find import find_model
from ds4.settings import Settings, Speculation
from ds4.speculate.loading import load_drafters
from tests.support.folders import prepared

MOE = {
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "shared_expert_intermediate_size": 32,
}
"""Makes a tiny qwen3_5 a mixture of experts."""

DFLASH_2 = {"conv_kernel_size": 3, "conv_group_size": 16, "selector_rank": 32, "selector_top_k": 8}

_WIDTH, _HALF, _HEADS, _KV_HEADS, _HEAD_SIZE = 64, 32, 4, 2, 32
_THETA = 10000.0
_MASK = 3


def load_head(model: Path, head: Path | None, kind="auto"):
    """The model's runner and the head's drafter, loaded as the engine loads them."""
    folder = find_model(str(model), False)
    runner = prepared(model).runner
    speculation = Speculation(types=(kind,), draft_model=head and str(head))
    return runner, load_drafters(folder, runner, Settings(speculation=speculation))[-1]


def mtp_weights(target, scripted=True, seed=0) -> dict[str, np.ndarray]:
    """As in a head's own folder."""
    shapes = {
        "fc.weight": (_WIDTH, 2 * _WIDTH),
        **_gains("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden"),
        **_layer_shapes("layers.0", query_parts=2),
    }
    if experts := target.config.get("num_experts"):
        shapes = {name: shape for name, shape in shapes.items() if ".mlp." not in name}
        shapes["layers.0.mlp.gate.weight"] = (experts, _WIDTH)
        shapes["layers.0.mlp.shared_expert_gate.weight"] = (1, _WIDTH)
        shapes |= _mlp_shapes("layers.0.mlp.shared_expert", 32)
        shapes |= _mlp_shapes("layers.0.mlp.switch_mlp", 32, experts)
    weights = _random(shapes, seed)
    if scripted:
        _spare_codes(weights)
        codes, _, signs = _codes(target)
        # It is wrong about what follows the third piece of a thought or an answer.
        mistaken = codes.copy()
        for pieces in (target.script.thought, target.script.answer):
            right, wrong = (signs[target.token(piece)] for piece in (pieces[2], pieces[0]))
            mistaken[(codes == right).all(axis=1)] = wrong
        weights["fc.weight"][:_HALF] = 0
        weights["fc.weight"][:_HALF, :_HALF] = _solve(codes, mistaken)
    return weights


def build_mtp(folder: Path, target, scripted=True, seed=0, **text_config) -> Path:
    config = {"model_type": "qwen3_5_mtp", "text_config": target.config | text_config}
    return save_head(folder, config, mtp_weights(target, scripted, seed), "mlx")


def as_original(weights: dict, fused_experts=True) -> dict:
    """An MTP head's weights as they are within Qwen's own checkpoints."""
    original = {name: array - ("norm" in name) for name, array in weights.items()}
    mlp = "layers.0.mlp"
    if f"{mlp}.gate.weight" in weights:
        stacks = {
            name: original.pop(f"{mlp}.switch_mlp.{name}.weight")
            for name in ("gate_proj", "up_proj", "down_proj")
        }
        if fused_experts:
            original[f"{mlp}.experts.down_proj"] = stacks.pop("down_proj")
            original[f"{mlp}.experts.gate_up_proj"] = np.concatenate([*stacks.values()], axis=1)
        else:
            for name, stack in stacks.items():
                original |= {f"{mlp}.experts.{n}.{name}.weight": w for n, w in enumerate(stack)}
    return {f"mtp.{name}": array for name, array in original.items()}


def build_dflash(folder: Path, target, scripted=True, seed=0, own=None, **config) -> Path:
    """`config` overrides entries of config.json, and `own` those of its dflash_config."""
    depth = target.config["num_hidden_layers"]
    own = {"target_layer_ids": [0, depth - 1], "mask_token_id": _MASK} | (own or {})
    second = "selector_rank" in own
    config = {
        "architectures": ["DFlash2DraftModel" if second else "DFlashDraftModel"],
        "model_type": "qwen3",
        "hidden_size": _WIDTH,
        "intermediate_size": 64,
        "num_hidden_layers": 2,
        "num_attention_heads": _HEADS,
        "num_key_value_heads": _KV_HEADS,
        "head_dim": _HEAD_SIZE,
        "rms_norm_eps": 1e-6,
        "rope_theta": _THETA,
        "max_position_embeddings": 4096,
        "vocab_size": target.config["vocab_size"],
        "num_target_layers": depth,
        "block_size": 6,
        "dflash_config": own,
    } | config
    shapes = {"fc.weight": (_WIDTH, 2 * _WIDTH), **_gains("norm", "hidden_norm")}
    for layer in ("layers.0", "layers.1"):
        shapes |= _layer_shapes(layer, query_parts=1)
        for name in ("attention_conv", "mlp_conv") if second else ():
            shapes[f"{layer}.{name}.base_kernel"] = (2, 3, _WIDTH)
            shapes[f"{layer}.{name}.kernel_projection.weight"] = (2 * 3 * 4, _WIDTH)
    if second:
        shapes["candidate_selector.hidden_projection.weight"] = (32, _WIDTH)
        for name in ("predecessor_codebook", "successor_codebook"):
            shapes[f"candidate_selector.{name}"] = (target.config["vocab_size"], 32)
    weights = _random(shapes, seed)
    if scripted:
        _teach_two_places(weights, target)
    return save_head(folder, config, weights, "pt")


def save_head(folder: Path, config: dict, weights: dict, origin: str) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    save_weights(folder / "model.safetensors", weights, origin)
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def save_weights(file: Path, weights: dict, origin: str) -> None:
    arrays = {name: mx.array(array) for name, array in weights.items()}
    mx.eval(arrays)
    mx.save_safetensors(str(file), arrays, {"format": origin})


def _teach_two_places(weights, target):
    """Query head n of the first layer looks n + 1 rows back, and follows the script from there."""
    _spare_codes(weights)
    codes, following, signs = _codes(target)
    weights["fc.weight"][:_HALF] = np.hstack([np.eye(_HALF), np.zeros((_HALF, 3 * _HALF))])
    q, k, v, o = (weights[f"layers.0.self_attn.{name}_proj.weight"] for name in "qkvo")
    q[: 2 * _HEAD_SIZE] = k[:_HEAD_SIZE] = v[:_HEAD_SIZE] = 0
    constant = _solve(codes, np.ones((len(codes), 1)))
    k[: _HEAD_SIZE // 2, :_HALF] = constant
    # The mask token has the default code, and must say nothing.
    v[:_HEAD_SIZE, :_HALF] = _solve(
        codes, codes * (codes != signs[_MASK]).any(axis=1, keepdims=True)
    )
    rates = _THETA ** -np.linspace(0, 1, _HEAD_SIZE // 2, endpoint=False)
    for head, wanted in enumerate((codes, following)):
        rows = slice(head * _HEAD_SIZE, (head + 1) * _HEAD_SIZE)
        angles = -(head + 1) * rates
        q[rows, :_HALF] = np.concatenate([np.cos(angles), np.sin(angles)])[:, None] * constant
        o[:_HALF, rows] = 6 * _solve(codes, wanted)
    weights["layers.0.self_attn.q_norm.weight"][:] = 30
    for name in ("self_attn.k_norm", "input_layernorm"):
        weights[f"layers.0.{name}.weight"][:] = 1
    weights["hidden_norm.weight"][:] = 1
    for name, array in weights.items():
        if name.endswith("base_kernel"):
            array[:] = np.array([1, 0, 0])[:, None]
        elif name.endswith(("kernel_projection.weight", "hidden_projection.weight")):
            array *= 0.02


def _codes(target):
    """The distinct codes, the code that follows each, and each token's code."""
    saved = mx.load(str(target.path / "model.safetensors"))
    embedding, head = (
        np.array(next(a for name, a in saved.items() if name.endswith(end)).astype(mx.float32))
        for end in ("embed_tokens.weight", "lm_head.weight")
    )
    signs = np.sign(embedding[:, :_HALF])
    codes = np.unique(signs, axis=0)
    return codes, signs[(codes @ head[:, :_HALF].T).argmax(axis=1)], signs


def _spare_codes(weights):
    for name, array in weights.items():
        if name.endswith(("o_proj.weight", "down_proj.weight")):
            array[..., :_HALF, :] = 0
            array *= 0.3
        elif name == "fc.weight":
            array *= 0.3
        elif "norm" in name:
            array[:] = 0.9 + array / 10


def _solve(inputs, outputs):
    return (np.linalg.pinv(inputs) @ outputs).T


def _random(shapes, seed):
    rng = np.random.default_rng(seed)
    return {
        name: (
            rng.uniform(0.4, 1.2, shape)
            if "norm" in name
            else rng.normal(0, shape[-1] ** -0.5 if name.endswith(".weight") else 0.8, shape)
        ).astype(np.float32)
        for name, shape in shapes.items()
    }


def _layer_shapes(layer, query_parts):
    attention = f"{layer}.self_attn"
    return {
        f"{attention}.q_proj.weight": (query_parts * _HEADS * _HEAD_SIZE, _WIDTH),
        f"{attention}.k_proj.weight": (_KV_HEADS * _HEAD_SIZE, _WIDTH),
        f"{attention}.v_proj.weight": (_KV_HEADS * _HEAD_SIZE, _WIDTH),
        f"{attention}.o_proj.weight": (_WIDTH, _HEADS * _HEAD_SIZE),
        **_gains(f"{attention}.q_norm", f"{attention}.k_norm", size=_HEAD_SIZE),
        **_gains(f"{layer}.input_layernorm", f"{layer}.post_attention_layernorm"),
        **_mlp_shapes(f"{layer}.mlp", 64),
    }


def _mlp_shapes(mlp, inner, *stack):
    return {
        f"{mlp}.gate_proj.weight": (*stack, inner, _WIDTH),
        f"{mlp}.up_proj.weight": (*stack, inner, _WIDTH),
        f"{mlp}.down_proj.weight": (*stack, _WIDTH, inner),
    }


def _gains(*names, size=_WIDTH):
    return {f"{name}.weight": (size,) for name in names}
