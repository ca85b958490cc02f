import shutil
from pathlib import Path

import numpy as np
import pytest
from huggingface_hub import constants, snapshot_download
from safetensors.numpy import load_file, save_file

from ds4.errors import ModelError
from ds4.model.source import find
from ds4.model.source.find import find_model
from ds4.service.startup import start
from ds4.settings import Settings
from tests.support.folders import (
    edit_config,
    prepared,
    refusal,
    shard_names,
    split_weights,
    write_index,
)
from tests.support.hub import serving_hub

NAME = "owner/tiny"


@pytest.fixture
def hub(model_copy, tmp_path, monkeypatch):
    with serving_hub(NAME, model_copy, tmp_path / "cache", monkeypatch) as server:
        yield server


def test_the_files_that_mlx_lm_would_get_are_downloaded(hub, capsys):
    split_weights(hub.folder)
    for name in ("custom.py", "trainer_state.json", "words.txt", "words.jsonl", "tools.jinja"):
        (hub.folder / name).write_text(name)
    needed = sorted(file.name for file in hub.folder.iterdir())
    (hub.folder / "original").mkdir()
    extras = ["pytorch_model.bin", "consolidated.safetensors"]
    for extra in [*extras, shard_names(3)[0], "original/tokenizer.model", "._tokenizer.model"]:
        (hub.folder / extra).write_text(extra)

    folder = find_model(NAME, False)
    assert sorted(hub.downloads) == needed
    assert (folder.name, prepared(NAME).architecture) == (NAME, "qwen3")
    printed = capsys.readouterr()
    assert "100%" in printed.err
    assert not printed.out


def test_a_models_own_code_is_needed_only_when_it_is_trusted(hub):
    (hub.folder / "custom.py").write_text("pass")
    snapshot_download(NAME, ignore_patterns="*.py")
    assert not (find_model(NAME, False).path / "custom.py").exists()
    assert (find_model(NAME, True).path / "custom.py").exists()


def test_an_old_copy_without_its_template_is_completed_at_its_own_commit(hub):
    old = Path(snapshot_download(NAME, ignore_patterns="*.jinja"))
    shutil.rmtree(old.parents[1] / "trees")
    hub.revisions["main"] = "2" * 40
    assert find_model(NAME, False).path == old
    assert (old / "chat_template.jinja").exists()


def test_no_name_is_the_default_model(hub, monkeypatch):
    monkeypatch.setattr(find, "default_model", lambda: NAME)
    assert find_model(None, False).name == NAME


def test_a_stale_index_on_the_hub(hub):
    write_index(hub.folder, shard_names(2))
    assert [file.name for file in find_model(NAME, False).weight_files] == ["model.safetensors"]


def test_a_cached_model_needs_no_network(hub):
    first = find_model(NAME, False)
    hub.requests.clear()
    assert find_model(NAME, False) == first
    # As an older hub client leaves the cache.
    shutil.rmtree(first.path.parents[1] / "trees")
    assert find_model(NAME, False) == first
    assert hub.requests == []


@pytest.mark.parametrize("lost", [shard_names(2)[1], "chat_template.jinja", "tokenizer.json"])
def test_an_interrupted_download_is_completed(hub, lost):
    split_weights(hub.folder)
    snapshot_download(NAME, ignore_patterns=lost)
    hub.downloads.clear()
    assert (find_model(NAME, False).path / lost).exists()
    assert hub.downloads == [lost]


def test_offline_a_copy_that_can_run_is_used_with_a_warning(hub, monkeypatch, caplog):
    snapshot_download(NAME, ignore_patterns="generation_config.json")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert find_model(NAME, False).generation == {}
    assert "incomplete copy" in caplog.text


def test_offline_without_the_weights(hub, monkeypatch):
    snapshot_download(NAME, ignore_patterns="*.safetensors")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert "unset HF_HUB_OFFLINE" in refusal(NAME)
    assert "unset HF_HUB_OFFLINE" in refusal("owner/other")


def test_no_such_repository(hub):
    assert "owner/typo is neither a folder nor a model on the" in refusal("owner/typo")


def test_a_gated_repository(hub):
    hub.gated = True
    assert f"{NAME} is gated" in refusal(NAME)


def test_no_network(hub):
    hub.shutdown()
    hub.server_close()
    assert "check the network" in refusal(NAME)


def test_a_cache_that_cannot_be_written(hub, tmp_path):
    (tmp_path / "cache").touch()
    assert "set HF_HOME" in refusal(NAME)


@pytest.mark.parametrize(
    ("change", "complaint"),
    [({"model_type": "t5"}, "'t5'"), ({"model_file": "custom.py"}, "--trust-remote-code")],
)
def test_a_model_that_cannot_run_is_refused_before_its_weights_come(hub, change, complaint):
    edit_config(hub.folder, **change)
    assert complaint in refusal(NAME)
    assert "model.safetensors" not in hub.downloads


def test_a_gguf_repository(hub):
    shutil.rmtree(hub.folder)
    hub.folder.mkdir()
    (hub.folder / "tiny-Q4_0.gguf").write_text("GGUF")
    assert f"{NAME}/tiny-Q4_0.gguf is in GGUF format" in refusal(NAME)
    assert hub.downloads == []


def test_a_damaged_blob_is_named(hub):
    blob = find_model(NAME, False).weight_files[0].resolve()
    blob.chmod(0o644)
    blob.write_bytes(blob.read_bytes()[:-1])
    assert f"delete {blob} and" in refusal(NAME)
    blob.unlink()
    assert prepared(NAME).architecture == "qwen3"


def test_a_cached_draft_head_needs_no_vocabulary_and_no_network(hub):
    (hub.folder / "tokenizer.json").unlink()
    edit_config(hub.folder, model_type="qwen3_5_mtp")
    downloaded = find_model(NAME, False, or_head=True)
    hub.requests.clear()
    assert find_model(NAME, False, or_head=True) == downloaded
    assert hub.requests == []


def test_weights_that_cannot_fit_are_not_downloaded(hub):
    (hub.folder / "model.safetensors").write_bytes(bytes(3 << 20))
    with pytest.raises(ModelError, match="has 3 MB of weights, and the memory budget is 2 MB"):
        start(Settings(model=NAME, memory_mb=2))
    assert "config.json" in hub.downloads
    assert "model.safetensors" not in hub.downloads


def test_a_vision_tower_does_not_count_against_the_budget(hub):
    file = hub.folder / "model.safetensors"
    tower = {"vision_tower.blocks.0.weight": np.zeros(3 << 20, np.uint8)}
    save_file(load_file(file) | tower, file)
    edit_config(hub.folder, vision_config={})
    with pytest.raises(ModelError, match="has 0 MB of weights"):
        find_model(NAME, False, budget_bytes=1000)
    assert "model.safetensors" not in hub.downloads
    assert find_model(NAME, False, budget_bytes=2 << 20).weight_files
