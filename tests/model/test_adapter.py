import json
import shutil

import mlx.core as mx
import mlx_lm
import pytest
from mlx.utils import tree_flatten
from mlx_lm.tuner.utils import linear_to_lora_layers

from ds4.cache.identity import weights_identity
from ds4.errors import ModelError
from ds4.model.forward.span import Span
from ds4.model.prepare import prepare_model
from ds4.model.source.find import find_model
from ds4.settings import Settings
from tests.support.folders import prepared

TOKENS = [5, 9, 2, 7, 11]
LORA = {"rank": 4, "scale": 3.0, "dropout": 0.5}


def write_adapter(model, folder, kind="lora", seed=0):
    """Random values in the files that `mlx_lm.lora` writes."""
    module = mlx_lm.utils.load_model(model)[0]
    module.freeze()
    linear_to_lora_layers(module, 2, LORA, use_dora=kind == "dora")
    mx.random.seed(seed)
    weights = {
        name: array + 0.05 * mx.random.normal(array.shape)
        for name, array in tree_flatten(module.trainable_parameters())
    }
    folder.mkdir()
    mx.save_safetensors(str(folder / "adapters.safetensors"), weights)
    config = {"fine_tune_type": kind, "num_layers": 2, "lora_parameters": LORA}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return folder


@pytest.mark.parametrize(
    ("architecture", "options", "kind", "kernels"),
    [
        ("qwen3", {}, "lora", "auto"),
        ("qwen3", {}, "dora", "off"),
        ("qwen3", {"bits": 4}, "lora", "auto"),
        ("qwen3_5", {"bits": 4}, "lora", "off"),
    ],
)
def test_logits_are_mlx_lms(tiny_model, tmp_path, architecture, options, kind, kernels):
    path = tiny_model(architecture, script=None, **options).path
    adapter = write_adapter(path, tmp_path / "adapter", kind)
    module = mlx_lm.utils.load_model(path)[0]
    without = module(mx.array([TOKENS]))[0]
    mlx_lm.utils.load_adapters(module, adapter).eval()
    wanted = module(mx.array([TOKENS]))[0]

    settings = Settings(adapter=adapter, kernels=kernels, threads=1)
    runner = prepare_model(find_model(str(path), False), settings).runner
    assert runner.packing == prepared(path).runner.packing
    got = runner.forward([Span(runner.new_cache(), TOKENS, len(TOKENS)) for _ in range(2)]).logits
    assert mx.abs(got[len(TOKENS) :] - wanted).max() < 0.01 * mx.abs(without - wanted).max()


def test_the_disk_caches_key_follows_the_adapters_content(tiny_model, tmp_path):
    path = tiny_model().path
    first, second = (write_adapter(path, tmp_path / str(seed), seed=seed) for seed in (0, 1))
    moved, scaled = (shutil.copytree(first, tmp_path / name) for name in ("moved", "scaled"))
    config = scaled / "adapter_config.json"
    config.write_text(config.read_text().replace("3.0", "4.0"))
    source = find_model(str(path), False)
    assert len({weights_identity(source, it) for it in (None, first, second, scaled)}) == 4
    assert weights_identity(source, moved / "adapters.safetensors") == weights_identity(
        source, first
    )


def test_adapters_that_cannot_be_used(tiny_model, tmp_path):
    path = tiny_model().path
    adapter = write_adapter(path, tmp_path / "adapter")
    config = adapter / "adapter_config.json"
    text = config.read_text()
    config.write_text(text, encoding="utf-8-sig")
    prepared(path, adapter=adapter)
    for content, complaint in (
        (text.replace('"rank": 4', '"rank": 8'), "does not fit tiny-qwen3"),
        (text.replace('"num_layers": 2', '"num_layers": 1'), "not an adapter parameter"),
        ("{}", "check adapter_config.json"),
        ('{"peft_type": "LORA"}', "PEFT adapter"),
    ):
        config.write_text(content)
        with pytest.raises(ModelError, match=complaint):
            prepared(path, adapter=adapter)
    with pytest.raises(ModelError, match=r"cannot read .*absent"):
        prepared(path, adapter=tmp_path / "absent")
