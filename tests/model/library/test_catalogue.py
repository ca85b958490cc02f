import json
import shutil

import pytest

from ds4.errors import ModelError
from ds4.model.library import inspection
from ds4.model.library.catalogue import Catalogue
from ds4.model.library.removal import plan_removal
from ds4.model.source.find import find_model
from ds4.paths import quantized_folder
from tests.support.folders import edit_config, prepared


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setenv("DS4_SHARED_MODELS", "lm-studio")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    return tmp_path / "home"


@pytest.fixture
def put(tiny_model):
    return lambda folder, **options: shutil.copytree(tiny_model(**options).path, folder)


def names(catalogue):
    return [model.name for model in catalogue.models()]


def test_every_place_is_listed(home, put):
    put(home / "mine/flat")
    put(home / "mine/owner/nested")
    put(home / "single")
    put(home / ".lmstudio/models/studio/theirs")
    put(quantized_folder() / "owner/copy-4bit")
    models = Catalogue([home / "mine", home / "single", home / "gone"]).models()
    assert {model.name: model.origin for model in models} == {
        "flat": "folder",
        "owner/nested": "folder",
        "single": "folder",
        "studio/theirs": "lm-studio",
        "owner/copy-4bit": "ds4",
    }


def test_lm_studios_folder_may_have_moved(home, put):
    put(home / "disk/studio/theirs")
    (home / "studio").mkdir()
    (home / ".lmstudio-home-pointer").write_text(f"{home / 'studio'}\n")
    (home / "studio/settings.json").write_text(json.dumps({"downloadsFolder": str(home / "disk")}))
    assert names(Catalogue()) == ["studio/theirs"]


@pytest.mark.parametrize("options", [{}, {"bits": 4}])
def test_the_description_is_that_of_the_loaded_model(home, put, options):
    folder = put(home / "tiny", **options)
    (model,), loaded = Catalogue([home]).models(), prepared(folder)
    for field in ("weight_bytes", "parameters", "quantization", "architecture"):
        assert getattr(model, field) == getattr(loaded, field)
    assert model.kind == "chat"


def test_names(home, put):
    for name in ("a/Tiny-1B", "a/twin", "b/twin"):
        put(home / name)
    catalogue = Catalogue([home], {"fast": "tiny-1b"})
    for name in ("a/Tiny-1B", "Tiny-1B", "tiny-1b:latest", "A/TINY-1B", "fast", "Fast:latest"):
        assert (catalogue.find(name).name, catalogue.find(name).aliases) == ("a/Tiny-1B", ("fast",))
    for name in ("twin", "tiny", "", str(home / "a/twin"), "a/../a/twin"):
        assert catalogue.find(name) is None
    assert find_model("tiny-1b", False, model_dirs=[home]).name == "a/Tiny-1B"
    with pytest.raises(ModelError, match="twin could be a/twin or b/twin"):
        find_model("twin", False, model_dirs=[home])
    for typo in ("tini-1b", "a/Tiny-2B", "tiny", "tiny:1b"):
        with pytest.raises(ModelError, match=r"Did you mean a/Tiny-1B\?"):
            find_model(typo, False, model_dirs=[home])


def test_what_cannot_run_is_left_out_with_its_reason(home, put):
    studio = home / ".lmstudio/models/x"
    (put(studio / "cut") / "model.safetensors").write_bytes(b"12345678 and no more")
    edit_config(put(studio / "speech"), model_type="no-such-thing")
    (put(studio / "broken") / "config.json").write_text("{")
    (studio / "Big-GGUF").mkdir()
    (studio / "Big-GGUF/big-Q4_0.gguf").write_text("GGUF")
    assert names(Catalogue()) == []
    problems = {entry.name: reason for entry, reason in Catalogue().problems()}
    assert "cut off" in problems["x/cut"]
    assert "no-such-thing" in problems["x/speech"]
    assert "not valid JSON" in problems["x/broken"]
    for name in ("big-gguf", "x/Big-GGUF", "hf.co/y/Other-GGUF:Q4_K_M"):
        with pytest.raises(ModelError, match=r"GGUF format.*MLX or safetensors"):
            find_model(name, False)


def test_a_model_is_read_again_only_when_it_changes(home, put, monkeypatch):
    folder, catalogue, reads = put(home / "tiny"), Catalogue([home]), []
    header = inspection._header
    monkeypatch.setattr(inspection, "_header", lambda file: reads.append(file) or header(file))
    assert catalogue.models() == catalogue.models()
    assert len(reads) == 1
    edit_config(folder, max_position_embeddings=12345)
    assert catalogue.find("tiny").context == 12345


def test_only_ds4s_own_copies_are_removed(home, put):
    kept = [put(home / "mine/flat"), put(home / ".lmstudio/models/x/theirs"), put(home / "o/far")]
    copy = put(quantized_folder() / "owner/copy-4bit")
    (quantized_folder() / "link").symlink_to(kept[0])
    (quantized_folder() / "linked").symlink_to(home / "o")
    catalogue = Catalogue([home / "mine"])
    for name, complaint in (("flat", "--model-dir"), ("theirs", "LM Studio"), ("far", "linked")):
        with pytest.raises(ModelError, match=complaint):
            plan_removal(catalogue, name)
    with pytest.raises(ModelError, match="Did you mean owner/copy-4bit"):
        plan_removal(catalogue, "copy-8bit")
    removal = plan_removal(catalogue, "copy-4bit")
    assert removal.freed_bytes == sum(file.stat().st_size for file in copy.iterdir())
    removal.carry_out()
    plan_removal(catalogue, "link").carry_out()
    assert not copy.exists()
    assert all((folder / "model.safetensors").exists() for folder in kept)
