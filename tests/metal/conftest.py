import pytest

from tests.metal.backend import Unchecked


@pytest.fixture
def ops():
    return Unchecked()


@pytest.fixture
def cache_folder(tmp_path, monkeypatch):
    """An empty place for verdicts."""
    monkeypatch.setenv("DS4_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"
