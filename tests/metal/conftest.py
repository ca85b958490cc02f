import mlx.core as mx
import pytest

from ds4.kernels import selection
from ds4.kernels.metal import check, step_check
from ds4.model import warmup
from tests.metal import emulator
from tests.metal.backend import Backend, Unchecked

if not (mx.metal.is_available() or emulator.RUNS_HERE):
    # tests/kernels/test_coverage.py reports one skip in place of these hundreds.
    collect_ignore_glob = ["test_*.py"]


@pytest.fixture
def ops():
    return Unchecked()


@pytest.fixture
def cache_folder(tmp_path, monkeypatch):
    """An empty place for verdicts."""
    monkeypatch.setenv("DS4_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def as_on_a_mac(monkeypatch, cache_folder):
    """Makes start-up choose Metal, and find whatever is right twice as fast as stock ops."""

    def pretend(*edit):
        backend = Backend(*edit)
        monkeypatch.setenv("DS4_MAC_SETTINGS", "metal")
        monkeypatch.setattr(selection, "UncheckedMetalOps", selection.MetalOps)
        monkeypatch.setattr(selection, "Library", lambda build: backend.library)
        monkeypatch.setattr(check, "_ratio", lambda *_: 2.0)
        monkeypatch.setattr(step_check.StepCheck, "_ratio", lambda *_: 2.0)
        monkeypatch.setattr(warmup, "_BATCHES", (2,))
        return backend

    return pretend
