import codecs
import json

import mlx.core as mx
import numpy as np
import pytest
from mlx.utils import tree_flatten
from mlx_lm.models import gpt2
from safetensors.numpy import load_file, save_file

from ds4.model.source.find import find_model
from tests.support.architectures import ARCHITECTURES
from tests.support.folders import edit_config, prepared, refusal, shard_names, split_weights
from tests.support.reference import cold_distributions

TOKENS = list(b"Some text")


def assert_computes_as(loaded, folder):
    logits = loaded.runner.model(mx.array([TOKENS]))[0]
    logprobs = logits - mx.logsumexp(logits, axis=-1, keepdims=True)
    np.testing.assert_allclose(logprobs, cold_distributions(folder, TOKENS), atol=1e-5)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_each_architecture_loads_as_with_mlx_lm(tiny_model, architecture):
    folder = tiny_model(architecture).path
    loaded = prepared(folder)
    assert (loaded.architecture, loaded.quantization) == (architecture, None)
    assert_computes_as(loaded, folder)


@pytest.mark.parametrize("bits", [4, 8])
def test_sizes_and_quantization(tiny_model, bits):
    plain, quantized = tiny_model().path, tiny_model(bits=bits, dtype="bfloat16").path
    count = sum(array.size for array in load_file(plain / "model.safetensors").values())
    stored = mx.load(str(quantized / "model.safetensors")).values()
    loaded = prepared(quantized)
    assert (loaded.parameters, loaded.quantization) == (count, f"{bits}-bit")
    assert loaded.weight_bytes == sum(array.nbytes for array in stored)


def test_weights_are_in_memory_after_loading(model_copy, tiny_model):
    loaded = prepared(model_copy)
    (model_copy / "model.safetensors").write_bytes(b"")
    assert_computes_as(loaded, tiny_model().path)


def test_an_untidy_folder_loads_only_its_own_weights(model_copy, tiny_model):
    tensors = load_file(model_copy / "model.safetensors")
    split_weights(model_copy)
    for leftover in (shard_names(3)[2], "model.safetensors"):
        save_file(
            {"old": np.zeros(1)} | {k: v * 0 for k, v in tensors.items()}, model_copy / leftover
        )
    (model_copy / "._model.safetensors").write_bytes(b"\x00\x05\x16\x07")
    for path in model_copy.glob("*.json"):
        path.write_bytes(codecs.BOM_UTF8 + path.read_bytes())
    assert find_model(str(model_copy), False).generation["temperature"] == 0
    assert_computes_as(prepared(model_copy), tiny_model().path)


@pytest.mark.parametrize(
    "names",
    [
        ["weights.00.safetensors", "weights.01.safetensors"],
        [f"model-0000{number}-of-00002.safetensors" for number in range(3)],
        [f"model.safetensors-0000{number}-of-00002.safetensors" for number in (1, 2)],
    ],
)
def test_other_shard_names(model_copy, tiny_model, names):
    split_weights(model_copy, names, index=False)
    assert_computes_as(prepared(model_copy), tiny_model().path)


@pytest.mark.parametrize(
    ("change", "complaint", "culprit"),
    [
        ({"num_hidden_layers": 30}, "weights do not fit", "Missing"),
        ({"num_hidden_layers": 1}, "weights do not fit", "layers.1."),
        ({"intermediate_size": 96}, "weights do not fit", "mlp."),
        ({"hidden_size": None}, "cannot build", "hidden_size"),
        ({"quantization": {"bits": 4}}, "cannot build", "group_size"),
    ],
)
def test_a_config_that_does_not_fit(model_copy, change, complaint, culprit):
    edit_config(model_copy, **change)
    message = refusal(model_copy).replace(str(model_copy / "config.json"), "CONFIG")
    assert all(part in message for part in (complaint, culprit, "CONFIG"))
    assert len(message) < 350


def test_remote_code_runs_only_with_the_flag(model_copy, tiny_model, tmp_path):
    trace = tmp_path / "ran"
    (model_copy / "custom.py").write_text(
        f"from mlx_lm.models.qwen3 import Model, ModelArgs\nopen({str(trace)!r}, 'w').close()\n"
    )
    edit_config(model_copy, model_type="brand_new", model_file="custom.py")
    assert "--trust-remote-code" in refusal(model_copy)
    assert not trace.exists()
    assert_computes_as(prepared(model_copy, trust_remote_code=True), tiny_model().path)
    assert trace.exists()


@pytest.mark.parametrize("prefix", ["", "transformer."])
def test_gpt2_with_either_naming(tmp_path, prefix):
    config = {"model_type": "gpt2", "n_ctx": 32, "n_positions": 32, "n_embd": 16, "n_head": 2}
    config |= {"n_layer": 1, "layer_norm_epsilon": 1e-5, "vocab_size": 256}
    original = gpt2.Model(gpt2.ModelArgs.from_dict(config))
    tensors = {
        prefix + name: array.T if ".c_" in name else array
        for name, array in tree_flatten(original.model.parameters())
    }
    tensors[f"{prefix}h.0.attn.bias"] = mx.ones((1, 1, 32, 32))
    tensors[f"{prefix}h.0.attn.masked_bias"] = mx.array(-1e4)
    tensors["lm_head.weight"] = original.model.wte.weight
    mx.save_safetensors(str(tmp_path / "model.safetensors"), tensors)
    (tmp_path / "config.json").write_text(json.dumps(config))

    tokens = mx.array([TOKENS])
    np.testing.assert_allclose(prepared(tmp_path).runner.model(tokens), original(tokens), atol=1e-5)
