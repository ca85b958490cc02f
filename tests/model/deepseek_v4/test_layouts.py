"""DeepSeek's own files and mlx-community's conversions, rebuilt in small from public source."""

import json
import re
import struct

import mlx.core as mx
import numpy as np
import pytest
from mlx.utils import tree_flatten
from mlx_lm.utils import quantize_model

from ds4.model.architectures.deepseek_v4.config import ModelArgs
from ds4.model.architectures.deepseek_v4.model import Model
from ds4.model.loading import load_module
from ds4.model.source.find import find_model
from tests.support.deepseek_v4 import SMALL
from tests.support.folders import prepared, refusal
from tests.support.weights import layer_weights

CONFIG = SMALL | {
    "num_hidden_layers": 2,
    "compress_ratios": [4, 128, 0],
    "num_hash_layers": 1,
    # Wider than one block of FP8 scales, and not a multiple of it.
    "hidden_size": 160,
    "hc_sinkhorn_iters": 2,
}
FP8 = {"quant_method": "fp8", "fmt": "e4m3", "scale_fmt": "ue8m0", "weight_block_size": [128, 128]}
FP4_VALUES = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
IN_FP8 = re.compile(r"(attn\.(wq_a|wq_b|wkv|wo_a|wo_b)|indexer\.wq_b|shared_experts\.w\d)\.weight")
TOKENS = mx.array([[5, 9, 2, 70, 31, 8, 44, 3, 90]])


def build(weights=None):
    model = Model(ModelArgs.from_dict(CONFIG))
    shapes = {name: array.shape for name, array in tree_flatten(model.parameters())}
    weights = weights or layer_weights(shapes, CONFIG, np.random.default_rng(0))
    return model.load_weights([(name, mx.array(values)) for name, values in weights.items()])


def parameters(model):
    return dict(tree_flatten(model.parameters()))


def load(folder):
    return load_module(find_model(str(folder), False))


def official_name(name):
    name = name.removeprefix("model.").replace("embed_tokens", "embed").replace("lm_head", "head")
    name = re.sub(r"(attn|ffn)_hc\.", r"hc_\1_", name).replace("hc_head.", "hc_head_")
    for ours, theirs in {"gate_proj": "w1", "down_proj": "w2", "up_proj": "w3"}.items():
        name = name.replace(ours, theirs)
    return name.replace("e_score_correction_bias", "bias")


def random_fp4(shape, rng):
    """Codes, two to a byte with the first in the low half; scales; and what they stand for."""
    codes = rng.integers(0, 16, shape, np.uint8)
    exponents = rng.integers(120, 123, (shape[0], shape[1] // 32), np.uint8)
    values = FP4_VALUES[codes] * 2.0 ** (exponents.repeat(32, axis=1) - 127.0)
    return ("I8", codes[:, ::2] | codes[:, 1::2] << 4), exponents, values


def random_fp8(shape, rng):
    sign, power, fraction = (rng.integers(*ends, shape) for ends in ((0, 2), (4, 9), (0, 8)))
    exponents = rng.integers(121, 125, [-(-size // 128) for size in shape], np.uint8)
    scales = 2.0 ** (exponents.repeat(128, 0).repeat(128, 1)[: shape[0], : shape[1]] - 127.0)
    values = (1 - 2 * sign) * 2.0 ** (power - 7) * (1 + fraction / 8) * scales
    return ("F8_E4M3", (sign << 7 | power << 3 | fraction).astype(np.uint8)), exponents, values


def official_tensors(random_expert, store_scales):
    """The tensors with their stored types, and the plain weights that they stand for."""
    rng, tensors, plain = np.random.default_rng(0), {}, {}

    def quantize(name, shape, random):
        tensors[name], exponents, values = random(shape, rng)
        tensors[name.replace(".weight", ".scale")] = store_scales(exponents)
        return values

    for ours, array in parameters(build()).items():
        name, values = official_name(ours), np.array(array)
        if "switch_mlp" in name:
            names = (name.replace("switch_mlp", f"experts.{n}") for n in range(len(values)))
            values = np.stack([quantize(each, values.shape[1:], random_expert) for each in names])
        elif IN_FP8.search(name):
            flat = values.reshape(-1, values.shape[-1])
            values = quantize(name, flat.shape, random_fp8).reshape(values.shape)
        elif "tid2eid" in name:
            tensors[name] = ("I64", values.astype(np.int64))
        else:
            tensors[name] = ("F32", values)
        plain[ours] = values
    tensors["mtp.0.attn.attn_sink"] = ("F32", np.zeros(4, np.float32))
    return tensors, plain


def save_official(folder, tensors):
    """By hand, since neither NumPy nor MLX has the FP8 types."""
    header, data = {}, b""
    for name, (kind, array) in tensors.items():
        offsets = [len(data), len(data) + array.nbytes]
        header[name] = {"dtype": kind, "shape": array.shape, "data_offsets": offsets}
        data += array.tobytes()
    text = json.dumps(header).encode()
    (folder / "model.safetensors").write_bytes(struct.pack("<Q", len(text)) + text + data)
    (folder / "config.json").write_text(json.dumps(CONFIG | {"quantization_config": FP8}))


def as_exponents(exponents):
    return "F8_E8M0", exponents


def as_floats(exponents):
    return "F32", (2.0 ** (exponents - 127.0)).astype(np.float32)


@pytest.mark.parametrize(
    ("experts", "scales", "kind"),
    [(random_fp4, as_exponents, "mxfp4"), (random_fp8, as_floats, "mxfp8")],
    ids=["Flash", "Flash-Base"],
)
def test_deepseeks_files_stay_packed_and_lose_nothing(tmp_path, experts, scales, kind):
    tensors, plain = official_tensors(experts, scales)
    save_official(tmp_path, tensors)
    loaded = load(tmp_path)
    layer = loaded.layers[0]
    assert (layer.ffn.switch_mlp.up_proj.mode, layer.attn.wo_a.mode) == (kind, "mxfp8")
    np.testing.assert_allclose(loaded(TOKENS), build(plain)(TOKENS), atol=1e-4)


def test_a_missing_expert_is_named(tmp_path):
    tensors, _ = official_tensors(random_fp4, as_exponents)
    del tensors["layers.1.ffn.experts.3.w2.weight"]
    save_official(tmp_path, tensors)
    assert "5 experts for model.layers.1.ffn.switch_mlp.down_proj.weight" in refusal(tmp_path)


def test_scales_that_would_be_rounded_are_refused(tmp_path):
    tensors, _ = official_tensors(random_fp8, lambda e: ("F32", as_floats(e)[1] * 1.5))
    save_official(tmp_path, tensors)
    assert "not powers of two" in refusal(tmp_path)


@pytest.mark.parametrize("older", [False, True])
def test_a_conversion_with_mixed_formats(tmp_path, older):
    def choose(path, _module):
        if "switch_mlp.down_proj" in path:
            return {"group_size": 32, "bits": 4, "mode": "mxfp4"}
        return {"group_size": 32, "bits": 2 if "switch_mlp" in path else 4}

    model, config = quantize_model(build(), CONFIG, 32, 4, quant_predicate=choose)
    stored = parameters(model)
    if older:
        stored = {
            re.sub(r"(attn|ffn)_hc", r"hc_\1", name): array.flatten(0, 1)
            if "wo_a" in name
            else array
            for name, array in stored.items()
        }
    mx.save_safetensors(str(tmp_path / "model.safetensors"), stored)
    (tmp_path / "config.json").write_text(json.dumps(config))
    loaded = load(tmp_path)
    assert loaded.layers[0].ffn.switch_mlp.gate_proj.bits == 2
    np.testing.assert_allclose(loaded(TOKENS), model(TOKENS), atol=1e-5)


def test_float32_norms_do_not_widen_a_16_bit_model(tmp_path):
    stored = {
        name: array if re.search("norm|tid2eid|compressor", name) else array.astype(mx.bfloat16)
        for name, array in parameters(build()).items()
    }
    mx.save_safetensors(str(tmp_path / "model.safetensors"), stored)
    (tmp_path / "config.json").write_text(json.dumps(CONFIG))
    model = prepared(tmp_path).runner.model
    cache = model.make_cache()
    logits, expected = model(TOKENS, cache), build()(TOKENS)
    assert {part.keys.dtype for layer in cache for part in layer.caches} == {logits.dtype}
    assert logits.dtype == mx.bfloat16
    assert mx.abs(logits - expected).mean() < 0.05 * expected.std()


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"scoring_func": "softmax"}, "scoring_func is 'softmax'"),
        ({"compress_ratios": [4, 7]}, "'ratio 7' is not supported"),
        ({"compress_ratios": [4]}, "1 layers out of 2"),
        ({"rope_scaling": {"type": "longrope"}}, "'longrope' is not supported"),
    ],
)
def test_a_config_that_would_run_wrongly_is_refused(tmp_path, change, cause):
    mx.save_safetensors(str(tmp_path / "model.safetensors"), parameters(build()))
    (tmp_path / "config.json").write_text(json.dumps(CONFIG | change))
    assert cause in refusal(tmp_path)
