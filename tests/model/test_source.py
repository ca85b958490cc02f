import json
import shutil

import mlx.core as mx
import pytest

from ds4.model.source.config import context_length
from ds4.model.source.find import default_model, find_model
from tests.support.folders import (
    INDEX,
    edit_config,
    refusal,
    shard_names,
    split_weights,
    write_index,
)


def weight_names(folder):
    return [file.name for file in find_model(str(folder), False).weight_files]


def test_a_folder_is_described(model_copy):
    shards = split_weights(model_copy)
    folder = find_model(f"{model_copy}/", False)
    assert (folder.name, folder.path, folder.context) == ("my-model", model_copy, 131072)
    assert folder.config["model_type"] == "qwen3"
    assert folder.generation["temperature"] == 0
    assert folder.weight_files == tuple(model_copy / shard for shard in shards)


@pytest.mark.parametrize("name", ["~/my-model", ".", "../my-model"])
def test_relative_and_home_paths(model_copy, monkeypatch, name):
    monkeypatch.setenv("HOME", str(model_copy.parent))
    monkeypatch.chdir(model_copy)
    folder = find_model(name, False)
    assert folder.name == "my-model"
    assert folder.path.is_absolute()
    assert folder.path.samefile(model_copy)


@pytest.mark.parametrize(("metal", "owner"), [(True, "mlx-community"), (False, "HuggingFaceTB")])
def test_the_default_model_depends_on_metal(monkeypatch, metal, owner):
    monkeypatch.setattr(mx.metal, "is_available", lambda: metal)
    assert default_model().startswith(f"{owner}/")


@pytest.mark.parametrize(
    "name", ["/no/such/folder", "./absent", "~nobody-here/x", "a/b/c", "x" * 5000, "a\nb"], ids=len
)
def test_a_name_that_is_no_folder_and_no_hub_name(name):
    assert f"{name!r} is neither a folder nor a hub name" in refusal(name)


def test_an_empty_name_or_a_file(model_copy):
    assert "name is empty" in refusal("")
    assert "name the model's folder" in refusal(model_copy / "model.safetensors")


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        (b'{"model_type": ', "is not valid JSON"),
        (b"\xff\x00\xfe", "is not valid JSON"),
        (b"[]", "is not a JSON object"),
        (b"{}", "names no model_type"),
        (b'{"model_type": "t5"}', "names the architecture 't5'"),
        (b'{"model_type": "cache"}', "names the architecture 'cache'"),
    ],
)
def test_a_bad_config(model_copy, text, complaint):
    (model_copy / "config.json").write_bytes(text)
    assert f"config.json {complaint}" in refusal(model_copy)


def test_a_missing_config(model_copy):
    (model_copy / "config.json").unlink()
    assert "config.json is missing" in refusal(model_copy)


def test_the_generation_config_is_optional(model_copy, caplog):
    path = model_copy / "generation_config.json"
    path.write_text("{")
    assert find_model(str(model_copy), False).generation == {}
    assert str(path) in caplog.text
    path.unlink()
    assert find_model(str(model_copy), False).generation == {}


def test_remote_code_needs_the_flag(model_copy):
    edit_config(model_copy, model_file="custom.py")
    assert "--trust-remote-code" in refusal(model_copy)
    assert "'custom.py', which is missing" in refusal(model_copy, trust_remote_code=True)


YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 100}


@pytest.mark.parametrize(
    ("config", "length"),
    [
        ({"n_positions": 1024}, 1024),
        ({"seq_length": 64, "max_position_embeddings": None}, 64),
        ({"max_position_embeddings": 77, "text_config": {"max_position_embeddings": 500}}, 500),
        ({"max_seq_len": 77, "text_config": {}}, 77),
        ({"max_position_embeddings": 100, "rope_scaling": YARN}, 400),
        ({"max_position_embeddings": 500, "rope_scaling": YARN}, 500),
        ({"max_position_embeddings": 100, "rope_scaling": YARN | {"rope_type": "llama3"}}, 100),
        ({"max_position_embeddings": -1, "model_max_length": 1e30, "n_ctx": "many"}, None),
    ],
)
def test_context_length(config, length):
    assert context_length(config) == length


@pytest.mark.parametrize(
    ("name", "complaint"),
    [
        ("model-Q4_K_M.gguf", "model-Q4_K_M.gguf is in GGUF format"),
        ("pytorch_model.bin", "only PyTorch weights (pytorch_model.bin)"),
        ("adapter_config.json", "holds an adapter"),
        ("._model.safetensors", "has no model*.safetensors"),
    ],
)
def test_other_kinds_of_weights(tmp_path, name, complaint):
    (tmp_path / name).touch()
    assert complaint in refusal(tmp_path)


def test_a_gguf_file_named_directly(tmp_path):
    assert "GGUF format" in refusal(tmp_path / "model.gguf")


@pytest.mark.parametrize("index", [True, False])
def test_hidden_files_are_skipped(model_copy, index):
    shards = split_weights(model_copy, index=index)
    for file in list(model_copy.iterdir()):
        file.with_name(f"._{file.name}").write_bytes(b"\x00\x05\x16\x07")
    assert weight_names(model_copy) == shards


def test_a_stale_or_broken_index_is_ignored(model_copy):
    write_index(model_copy, shard_names(3))
    assert weight_names(model_copy) == ["model.safetensors"]
    shards = split_weights(model_copy, index=False)
    assert weight_names(model_copy) == shards
    for broken in ("{", json.dumps({"weight_map": []})):
        (model_copy / INDEX).write_text(broken)
        assert weight_names(model_copy) == shards


def test_indexed_extras_are_not_needed(model_copy):
    write_index(model_copy, ["model.safetensors", "vision.safetensors"])
    assert weight_names(model_copy) == ["model.safetensors"]


def test_leftovers_of_another_revision(model_copy):
    shards = split_weights(model_copy)
    shutil.copy(model_copy / shards[0], model_copy / shard_names(3)[0])
    shutil.copy(model_copy / shards[0], model_copy / "model.safetensors")
    assert weight_names(model_copy) == shards
    (model_copy / INDEX).unlink()
    assert "more than one set of weights" in refusal(model_copy)
    (model_copy / "model.safetensors").unlink()
    assert weight_names(model_copy) == shards


@pytest.mark.parametrize("index", [True, False])
@pytest.mark.parametrize("lost", [0, 1])
def test_a_missing_shard(model_copy, index, lost):
    shard = model_copy / split_weights(model_copy, index=index)[lost]
    shard.unlink()
    assert f"{shard} is missing" in refusal(model_copy)


def test_an_index_without_any_weights(model_copy):
    (model_copy / "model.safetensors").unlink()
    write_index(model_copy, shard_names(2))
    assert f"{shard_names(2)[0]} is missing" in refusal(model_copy)


@pytest.mark.parametrize("kept", [0, 5, 100, -1])
def test_a_cut_off_shard(model_copy, kept):
    shard = model_copy / split_weights(model_copy)[1]
    shard.write_bytes(shard.read_bytes()[:kept])
    assert f"{shard} is cut off" in refusal(model_copy)


def test_a_clone_without_git_lfs(model_copy):
    (model_copy / "model.safetensors").write_text("version https://git-lfs.github.com/spec/v1\n")
    assert "git lfs pull" in refusal(model_copy)
