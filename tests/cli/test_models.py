"""ds4 pull, list and rm."""

import io
import sys

import pytest

from ds4.cli.main import main
from tests.support.hub import serving_hub

NAME = "owner/tiny"


@pytest.fixture
def hub(model_copy, tmp_path, monkeypatch):
    with serving_hub(NAME, model_copy, tmp_path / "cache", monkeypatch) as server:
        yield server


@pytest.fixture
def ds4(capsys):
    def run(line):
        main(line.split())
        return capsys.readouterr().out

    return run


def rows(table):
    return {row[0]: row[1:] for row in map(str.split, table.splitlines()[1:])}


def test_from_pull_to_rm(hub, ds4, monkeypatch, tmp_path):
    monkeypatch.setattr("ds4.model.quantize.copy.fixed_tokens", lambda *_: [1, 2, 3])
    assert "ds4 pull" in ds4("list")
    assert ds4(f"pull {NAME}") == f"Pulled {NAME} at {'1' * 12}\n"
    assert "up to date" in ds4("pull tiny")
    hub.revisions |= {"main": "2" * 40, "v1": "1" * 40}
    assert ds4("pull tiny").startswith(f"Updated {NAME} from {'1' * 12} to {'2' * 12}")
    ds4("pull tiny --revision v1")
    assert "KL divergence" in ds4("pull tiny --bits 8")

    listed = rows(ds4(f"list --model-dir {hub.folder}"))
    assert list(listed) == ["my-model", NAME, f"{NAME}-8bit", f"{NAME}@v1"]
    kind, _, _, *rest = listed[f"{NAME}-8bit"]
    assert (kind, rest) == ("chat", ["8-bit", "yes", "ds4"])

    monkeypatch.setattr(sys, "stdin", io.StringIO("y\n"))
    with pytest.raises(SystemExit, match="pass --yes"):
        ds4("rm tiny")
    with pytest.raises(SystemExit, match="deletes nothing"):
        ds4(f"rm -y tiny my-model --model-dir {hub.folder}")
    assert len(rows(ds4("list").partition("NAME")[2])) == 3
    monkeypatch.setattr(sys.stdin, "isatty", lambda: True)
    assert str(tmp_path / "cache") in ds4("rm tiny tiny@v1 tiny-8bit")
    assert "no models" in ds4("list")
    assert not list((tmp_path / "cache").glob("models--*"))


def test_list_says_what_does_not_fit_and_what_was_left_out(ds4, model_copy, monkeypatch):
    monkeypatch.setattr("ds4.model.device.usable_memory", lambda: 1000)
    folder = model_copy.parent / "odd\x1b[2J"
    folder.mkdir()
    (folder / "big.gguf").touch()
    listing = f"list --model-dir {model_copy.parent}"
    assert rows(ds4(listing))["my-model"][-2] == "no"
    assert rows(ds4(f"{listing} --memory-mb 100"))["my-model"][-2] == "yes"
    everything = ds4(f"{listing} --all")
    assert ("GGUF format" in everything, "\x1b" in everything) == (True, False)
