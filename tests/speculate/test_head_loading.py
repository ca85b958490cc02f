"""Which head is loaded from which files, and how one that does not fit is refused."""

import shutil

import mlx.core as mx
import numpy as np
import pytest

from ds4.errors import Ds4Error, ModelError
from ds4.model.forward.span import Span
from ds4.settings import Speculation
from tests.support.folders import refusal
from tests.support.heads import (
    MOE,
    as_original,
    build_dflash,
    build_mtp,
    load_head,
    mtp_weights,
    save_weights,
)


@pytest.fixture
def target(tiny_model):
    return tiny_model("qwen3_5")


def refused(model, head, kind="auto"):
    with pytest.raises(ModelError) as raised:
        load_head(model, head, kind)
    assert "\n" not in str(raised.value)
    return str(raised.value)


def test_auto_tells_the_kinds_apart(target, tmp_path):
    folders = [build_mtp(tmp_path / "a", target), build_dflash(tmp_path / "b", target), target.path]
    names = [load_head(target.path, folder)[1].name for folder in folders]
    assert names == ["draft-mtp", "draft-dflash", "draft-model"]


@pytest.mark.parametrize("layout", ["original", "converted", "converted but for the norms"])
def test_a_models_own_head_is_used_only_when_asked(target, tmp_path, layout):
    weights = mtp_weights(target, scripted=False)
    stored = as_original(weights)
    if layout == "converted":
        stored = {f"language_model.mtp.{name}": array for name, array in weights.items()}
    folder = shutil.copytree(target.path, tmp_path / "model")
    save_weights(folder / "mtp.safetensors", stored, "pt" if layout == "original" else "mlx")
    assert load_head(folder, None)[0].head is None
    for model, head in ((folder, None), (target.path, folder)):
        loaded = load_head(model, head, "draft-mtp")[0].head
        np.testing.assert_allclose(np.array(loaded.norm.weight), weights["norm.weight"], atol=1e-6)
        assert folder / "mtp.safetensors" in loaded.source.weight_files


@pytest.mark.parametrize("build", [build_mtp, build_dflash])
def test_a_head_takes_a_quantized_targets_precision(tiny_model, tmp_path, build):
    config = {"tie_word_embeddings": True}
    target = tiny_model("qwen3_5", script=None, bits=4, dtype="bfloat16", config=config)
    runner, _ = load_head(target.path, build(tmp_path, target, scripted=False))
    cache = runner.new_cache()
    runner.forward([Span(cache, [1, 2])])
    assert cache.head_layers[0].keys.dtype == mx.bfloat16


@pytest.mark.parametrize(
    ("build", "options", "reason"),
    [
        (build_mtp, {"hidden_size": 128}, "a hidden size of 128, not 64"),
        (build_mtp, {"vocab_size": 1000}, "a vocabulary size of 1000"),
        (build_mtp, {"num_hidden_layers": 40}, "a layer count of 40, not 4"),
        (build_mtp, {"mtp_num_hidden_layers": 2}, "it has 2 layers"),
        (build_mtp, {"intermediate_size": 128}, "Expected shape"),
        (build_mtp, MOE, "parameters not in model"),
        (build_dflash, {"hidden_size": 128}, "a hidden size of 128, not 64"),
        (build_dflash, {"vocab_size": 1000}, "a vocabulary size of 1000"),
        (build_dflash, {"num_target_layers": 36}, "a layer count of 36, not 4"),
        (build_dflash, {"own": {"target_layer_ids": [1, 4]}}, "reads layers [1, 4]"),
        (build_dflash, {"own": {"mask_token_id": 9999}}, "mask token, 9999"),
        (build_dflash, {"block_size": 1}, "block_size of 1"),
        (build_dflash, {"layer_types": ["linear_attention"] * 2}, "layer_types"),
        (build_dflash, {"layer_types": ["sliding_attention"] * 2}, "no sliding_window"),
        (build_dflash, {"num_hidden_layers": 3}, "Missing 11 parameters"),
        (build_dflash, {"head_dim": None}, "head_dim"),
        (build_dflash, {"dflash_config": "yes"}, "my-head/config.json describes"),
    ],
)
def test_a_misfit_is_refused(target, tmp_path, build, options, reason):
    head = build(tmp_path / "my-head", target, scripted=False, **options)
    message = refused(target.path, head)
    assert reason in message
    assert "my-head" in message


def test_a_target_that_a_head_cannot_read(tiny_model, target, tmp_path):
    assert "only for the Qwen3.5" in refused(tiny_model().path, build_mtp(tmp_path / "a", target))
    for family in ("mamba2", "deepseek_v4"):
        other = tiny_model(family, script=None)
        head = build_dflash(tmp_path / family, other, scripted=False)
        assert "cannot read models of this architecture" in refused(other.path, head)


def test_the_wrong_kind_of_folder(target, tmp_path):
    mtp, dflash = build_mtp(tmp_path / "a", target), build_dflash(tmp_path / "b", target)
    assert "no MTP weights" in refused(target.path, None, "draft-mtp")
    assert "no MTP weights" in refused(target.path, dflash, "draft-mtp")
    assert "not a DFlash drafter" in refused(target.path, mtp, "draft-dflash")
    assert "is a draft head" in refused(target.path, dflash, "draft-model")
    assert "is a draft head" in refusal(mtp)
    with pytest.raises(Ds4Error, match="draft-dflash needs --draft-model"):
        Speculation(types=("draft-dflash",))


def test_a_head_with_16_bit_experts_runs(tiny_model, tmp_path):
    target = tiny_model("qwen3_5", dtype="bfloat16", config=MOE)
    runner, _ = load_head(target.path, build_mtp(tmp_path, target))
    cache, (first, second, third, _) = runner.new_cache(), map(target.token, target.script.answer)
    runner.forward([Span(cache, [1, 2])])
    chain = runner.head.draft(cache.head_layers, first, 2, lambda _, row: mx.argmax(row, axis=-1))
    assert chain.tolist() == [second, third]
