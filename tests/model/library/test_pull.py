import pytest
from huggingface_hub import constants

from ds4.errors import Ds4Error, ModelError
from ds4.model.library.catalogue import Catalogue
from ds4.model.library.pull import pull
from ds4.model.library.removal import plan_removal
from ds4.model.source.download import repository_folder
from ds4.model.source.find import find_model
from tests.support.hub import COMMIT, serving_hub

NAME = "owner/tiny"
NEWER = "2" * 40


@pytest.fixture
def hub(model_copy, tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "DOWNLOAD_CHUNK_SIZE", 4096)
    with serving_hub(NAME, model_copy, tmp_path / "cache", monkeypatch) as server:
        yield server


def quietly(*_):
    pass


def cancel_halfway(_status, done, total):
    if total and done > total / 2:
        raise Ds4Error("cancelled")


def change_weights(hub, revision="main"):
    file = hub.folder / "model.safetensors"
    file.write_bytes(file.read_bytes()[:-4] + b"\1\2\3\4")
    hub.revisions[revision] = NEWER


def names():
    return [model.name for model in Catalogue().models()]


def test_progress_counts_up_to_the_weights_size(hub):
    reports = []
    model = pull(f"https://huggingface.co/{NAME}", lambda *report: reports.append(report))
    assert Catalogue().models() == [model]
    size = (hub.folder / "model.safetensors").stat().st_size
    done = [done for _, done, total in reports if total == size]
    assert (done == sorted(done), done[-1], len(done) > 10) == (True, size, True)
    assert find_model("tiny", False).path == model.path


def test_an_interrupted_pull_resumes_within_the_file(hub):
    with pytest.raises(Ds4Error, match="cancelled"):
        pull(NAME, cancel_halfway)
    assert names() == []
    weights = (hub.folder / "model.safetensors").read_bytes()
    assert (pull("tiny", quietly).path / "model.safetensors").read_bytes() == weights
    assert len(weights) / 2 < hub.offsets[0] < len(weights)
    assert hub.downloads.count("model.safetensors") == 1


def test_a_damaged_partial_file_is_discarded(hub):
    with pytest.raises(Ds4Error, match="cancelled"):
        pull(NAME, cancel_halfway)
    (partial,) = repository_folder(NAME).glob("blobs/*.incomplete")
    partial.write_bytes(bytes(100))
    with pytest.raises(ModelError, match="arrived damaged"):
        pull(NAME, quietly)
    assert pull(NAME, quietly).name == NAME


def test_an_update_takes_over_only_when_it_is_whole(hub):
    first = pull(NAME, quietly)
    hub.downloads.clear()
    assert pull("tiny:latest", quietly) == first
    change_weights(hub)
    with pytest.raises(Ds4Error, match="cancelled"):
        pull(NAME, cancel_halfway)
    assert find_model(NAME, False).path.name == COMMIT
    assert pull(NAME, quietly).path.name == find_model(NAME, False).path.name == NEWER
    assert hub.downloads == ["model.safetensors"]


def test_a_revision_is_a_model_of_its_own(hub):
    pull(NAME, quietly)
    change_weights(hub, "v2")
    assert pull("tiny@v2", quietly).path.name == NEWER
    hub.requests.clear()
    assert [find_model(name, False).path.name for name in ("tiny", "tiny@v2")] == [COMMIT, NEWER]
    assert hub.requests == []
    with pytest.raises(ModelError, match="no branch, tag or commit named v3"):
        pull(f"{NAME}@v3", quietly)
    with pytest.raises(ModelError, match="not the name of a branch"):
        pull(f"{NAME}@../../x", quietly)

    plan_removal(Catalogue(), "tiny").carry_out()
    assert names() == [f"{NAME}@v2"]
    assert find_model("tiny", False).path.name == NEWER
    plan_removal(Catalogue(), "tiny").carry_out()
    assert not repository_folder(NAME).exists()


def test_removing_a_tag_keeps_the_files_that_main_shares(hub):
    hub.revisions["v1"] = COMMIT
    pull(NAME, quietly)
    pull(f"{NAME}@v1", quietly)
    plan_removal(Catalogue(), "tiny@v1").carry_out()
    assert names() == [NAME]


def test_an_unfinished_download_can_be_removed(hub):
    with pytest.raises(Ds4Error, match="cancelled"):
        pull(NAME, cancel_halfway)
    plan_removal(Catalogue(), NAME).carry_out()
    assert not repository_folder(NAME).exists()


def test_a_copy_without_its_template_is_not_listed(hub):
    (pull(NAME, quietly).path / "chat_template.jinja").unlink()
    assert names() == []
    assert "incomplete" in Catalogue().problems()[0][1]


def test_errors(hub, model_copy, monkeypatch):
    pull(NAME, quietly)
    with pytest.raises(ModelError, match=f"Did you mean {NAME}"):
        pull("owner/tinny", quietly)
    with pytest.raises(ModelError, match="hub name"):
        pull(str(model_copy), quietly)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(ModelError, match="unset HF_HUB_OFFLINE"):
        pull(NAME, quietly)
