"""Tiny models that see, saved as transformers saves them, and prompts with pictures for them.

    model = vision_model("qwen3_5")                # the fixture; options are `build_model`'s
    prompt = interleave(text(9), Picture(model, seed=1), text(5))

Their sizes differ from real models': a patch has 8 pixels each way.
"""

import json
import threading
from dataclasses import replace

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from ds4.tokens import ImageRows, ModelInput
from tests.support.templates import PROMPT_OPENS
from tests.support.tiny import build_model

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
FAMILIES = ("smolvlm", "qwen3_5", "gemma4")
VARIANTS = (*FAMILIES, "qwen3_5_moe", "gemma4_causal")
"""The last is like Gemma 4's small models: causal image rows, and clipped projections."""

_PATCH, _WIDTH, _HIDDEN, _TEXT_WIDTH, _DEPTH = 8, 96, 64, 64, 2
_HEADS = 4
"""So a head has 24 features, and needs padding as Qwen's 72 do."""
_MERGE = {"smolvlm": 2, "qwen3_5": 2, "gemma4": 3}
_MARKERS = {
    "smolvlm": ("<image>", "<fake_token_around_image>", "<global-img>"),
    "qwen3_5": ("<|image_pad|>", "<|vision_start|>", "<|vision_end|>"),
    "gemma4": ("<|image|>", "<|image>", "<image|>"),
}
_ROPE = {"rope_type": "default", "rope_theta": 100.0, "partial_rotary_factor": 0.5}
_QWEN = {"rope_parameters": _ROPE | {"mrope_section": [3, 3, 2], "mrope_interleaved": True}}
_EXPERTS = {
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "shared_expert_intermediate_size": 32,
}
_GEMMA = {"layer_types": ["sliding_attention", "full_attention"] * 2, "use_double_wide_mlp": False}
_TEXT = {
    "smolvlm": ("llama", {}),
    "qwen3_5": ("qwen3_5", _QWEN),
    "qwen3_5_moe": ("qwen3_5", _QWEN | _EXPERTS),
    "gemma4": ("gemma4_text", _GEMMA | {"use_bidirectional_attention": "vision"}),
    "gemma4_causal": ("gemma4_text", _GEMMA),
}


@pytest.fixture(scope="session")
def vision_model(tmp_path_factory):
    """`build_vision_model` without its first argument. Equal arguments share a folder."""
    built = {}

    def build(variant, **options):
        key = repr((variant, sorted(options.items())))
        if key not in built:
            folder = tmp_path_factory.mktemp("vision") / f"tiny-{variant}"
            built[key] = build_vision_model(folder, variant, **options)
        return built[key]

    return build


def family_of(variant):
    return next(family for family in FAMILIES if variant.startswith(family))


def build_vision_model(folder, variant, template=PROMPT_OPENS, **options):
    family, (architecture, own) = family_of(variant), _TEXT[variant]
    template = replace(template, special=(*template.special, *_MARKERS[family]))
    own = json.loads(json.dumps(own | options.pop("config", {})))
    model = build_model(folder, architecture, template=template, config=own, **options)
    weights = load_file(folder / "model.safetensors")
    convert = {"smolvlm": _smolvlm, "qwen3_5": _qwen, "gemma4": _gemma}[family]
    config, weights, shapes, processor = convert(dict(model.config), weights, variant)
    rng = np.random.default_rng(1)
    weights |= {name: _values(name, shape, rng) for name, shape in shapes.items()}
    config |= {"image_token_id": model.token(_MARKERS[family][0]), "tie_word_embeddings": False}
    arrays = {name: np.array(array, np.float32, order="C") for name, array in weights.items()}
    save_file(arrays, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    (folder / "preprocessor_config.json").write_text(json.dumps(processor, indent=2))
    return replace(model, config=config)


class Picture:
    """Random pixels that count how often, and on which threads, they are asked for."""

    def __init__(self, model, seed, grid=(3, 5)):
        family = family_of(model.config["model_type"].replace("idefics3", "smolvlm"))
        self.grid = (4, 4) if family == "smolvlm" else grid
        self.token = model.config["image_token_id"]
        self.digest = bytes([seed])
        shape = [side * _PATCH * _MERGE[family] for side in self.grid]
        self.array = np.random.default_rng(seed).integers(0, 256, (*shape, 3), np.uint8)
        self.decoded_on = []

    def decode(self):
        self.decoded_on.append(threading.current_thread().name)
        return self.array


def interleave(*parts):
    """A prompt from lists of token ids and Pictures."""
    tokens, images = [], []
    for part in parts:
        if isinstance(part, Picture):
            rows = {"grid": part.grid, "digest": part.digest, "pixels": part.decode}
            images.append(ImageRows(start=len(tokens), **rows))
            part = [part.token] * (part.grid[0] * part.grid[1])
        tokens += part
    return ModelInput(tokens, images=images)


def _values(name, shape, rng):
    if name.endswith(("_min", "_max")):
        return rng.uniform(1.5, 2.5, shape) * (1 if name.endswith("_max") else -1)
    if name.endswith("std_scale") or ("norm" in name and name.endswith("weight")):
        return rng.uniform(0.7, 1.3, shape) * (0.5 if name.endswith("q_norm.weight") else 1)
    if len(shape) == 1 or "pos" in name:
        return rng.normal(0, 0.3, shape)
    return rng.normal(0, np.prod(shape[1:]) ** -0.5, shape)


def _biased(prefix, **shapes):
    return {
        f"{prefix}{name.replace('__', '.')}.{kind}": size
        for name, shape in shapes.items()
        for kind, size in (("weight", shape), ("bias", shape[:1]))
    }


def _smolvlm(text, weights, variant):
    side = 4 * _MERGE["smolvlm"]
    vision = {
        "hidden_size": _WIDTH,
        "intermediate_size": _HIDDEN,
        "num_hidden_layers": _DEPTH,
        "num_attention_heads": _HEADS,
        "image_size": side * _PATCH,
        "patch_size": _PATCH,
    }
    shapes = _biased(
        "model.vision_model.",
        embeddings__patch_embedding=(_WIDTH, 3, _PATCH, _PATCH),
        post_layernorm=(_WIDTH,),
    )
    shapes["model.vision_model.embeddings.position_embedding.weight"] = (side**2, _WIDTH)
    shapes["model.connector.modality_projection.proj.weight"] = (_TEXT_WIDTH, 4 * _WIDTH)
    for layer in range(_DEPTH):
        shapes |= _biased(
            f"model.vision_model.encoder.layers.{layer}.",
            **{f"self_attn__{name}_proj": (_WIDTH, _WIDTH) for name in ("q", "k", "v", "out")},
            layer_norm1=(_WIDTH,),
            layer_norm2=(_WIDTH,),
            mlp__fc1=(_HIDDEN, _WIDTH),
            mlp__fc2=(_WIDTH, _HIDDEN),
        )
    config = {"model_type": "idefics3", "scale_factor": 2, "pad_token_id": 0}
    weights = {name.replace("model.", "model.text_model."): w for name, w in weights.items()}
    edge = side * _PATCH
    processor = {"max_image_size": {"longest_edge": edge}, "size": {"longest_edge": 2 * edge}}
    return config | {"text_config": text, "vision_config": vision}, weights, shapes, processor


def _qwen(text, weights, variant):
    sizes = {"patch_size": _PATCH, "temporal_patch_size": 2}
    vision = sizes | {
        "hidden_size": _WIDTH,
        "intermediate_size": _HIDDEN,
        "depth": _DEPTH,
        "num_heads": _HEADS,
        "hidden_act": "gelu_pytorch_tanh",
        "spatial_merge_size": 2,
        "num_position_embeddings": 49,
        "out_hidden_size": _TEXT_WIDTH,
    }
    shapes = _biased(
        "model.visual.",
        patch_embed__proj=(_WIDTH, 3, 2, _PATCH, _PATCH),
        merger__norm=(_WIDTH,),
        merger__linear_fc1=(4 * _WIDTH, 4 * _WIDTH),
        merger__linear_fc2=(_TEXT_WIDTH, 4 * _WIDTH),
    )
    shapes["model.visual.pos_embed.weight"] = (49, _WIDTH)
    for layer in range(_DEPTH):
        shapes |= _biased(
            f"model.visual.blocks.{layer}.",
            attn__qkv=(3 * _WIDTH, _WIDTH),
            attn__proj=(_WIDTH, _WIDTH),
            norm1=(_WIDTH,),
            norm2=(_WIDTH,),
            mlp__linear_fc1=(_HIDDEN, _WIDTH),
            mlp__linear_fc2=(_WIDTH, _HIDDEN),
        )
    original = {}
    for name, array in weights.items():
        name = name.removeprefix("language_model.").replace("model.", "model.language_model.")
        if "conv1d" in name:
            array = array.swapaxes(1, 2)
        elif "norm" in name and "linear_attn" not in name:
            array = array - 1
        original[name] = array
    for name in [name for name in original if name.endswith("switch_mlp.down_proj.weight")]:
        gate, up, down = (original.pop(name.replace("down", it)) for it in ("gate", "up", "down"))
        experts = name.replace("switch_mlp.down_proj.weight", "experts")
        original[f"{experts}.gate_up_proj"] = np.concatenate([gate, up], axis=1)
        original[f"{experts}.down_proj"] = down
    text["model_type"] = f"{variant}_text"
    config = {"model_type": variant, "text_config": text, "vision_config": vision}
    processor = sizes | {"merge_size": 2, "size": {"shortest_edge": 1024, "longest_edge": 16384}}
    return config, original, shapes, processor


def _gemma(text, weights, variant):
    is_small, size = variant == "gemma4_causal", _WIDTH // _HEADS
    sizes = {"patch_size": _PATCH, "pooling_kernel_size": 3}
    vision = sizes | {
        "hidden_size": _WIDTH,
        "intermediate_size": _HIDDEN,
        "num_hidden_layers": _DEPTH,
        "num_attention_heads": _HEADS,
        "num_key_value_heads": _HEADS,
        "head_dim": size,
        "hidden_activation": "gelu_pytorch_tanh",
        "rms_norm_eps": 1e-6,
        "position_embedding_size": 256,
        "use_clipped_linears": is_small,
        "standardize": not is_small,
    }
    own = {
        "patch_embedder.input_proj.weight": (_WIDTH, 3 * _PATCH**2),
        "patch_embedder.position_embedding_table": (2, 256, _WIDTH),
        **({} if is_small else {"std_bias": (_WIDTH,), "std_scale": (_WIDTH,)}),
    }
    linears = {f"self_attn.{name}_proj": (_WIDTH, _WIDTH) for name in "qkvo"}
    linears |= {f"mlp.{name}_proj": (_HIDDEN, _WIDTH) for name in ("gate", "up")}
    linears["mlp.down_proj"] = (_WIDTH, _HIDDEN)
    for layer in (f"encoder.layers.{index}" for index in range(_DEPTH)):
        for name, shape in linears.items():
            own[f"{layer}.{name}.linear.weight"] = shape
            for limit in ("input_min", "input_max", "output_min", "output_max") * is_small:
                own[f"{layer}.{name}.{limit}"] = ()
        for name in ("input", "post_attention", "pre_feedforward", "post_feedforward"):
            own[f"{layer}.{name}_layernorm.weight"] = (_WIDTH,)
        own |= {f"{layer}.self_attn.{name}_norm.weight": (size,) for name in "qk"}
    shapes = {f"model.vision_tower.{name}": shape for name, shape in own.items()}
    shapes["model.embed_vision.embedding_projection.weight"] = (_TEXT_WIDTH, _WIDTH)
    weights = {name.replace("model.", "model.language_model.", 1): w for name, w in weights.items()}
    weights["language_model.lm_head.weight"] = weights.pop("lm_head.weight")
    config = {"model_type": "gemma4", "vocab_size": text["vocab_size"], "audio_config": None}
    config |= {"text_config": text, "vision_config": vision}
    return config, weights, shapes, sizes | {"max_soft_tokens": 70}
