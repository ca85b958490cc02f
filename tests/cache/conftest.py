import pytest

from ds4.cache.disk import tier
from tests.support.driving import PATIENCE, Driver


@pytest.fixture(autouse=True)
def _write_at_once(monkeypatch):
    monkeypatch.setattr(tier, "SETTLE_SECONDS", 0)
    # On a slow machine, writing between steps would change which files a test finds.
    monkeypatch.setattr(tier, "BUSY_SECONDS", PATIENCE)


@pytest.fixture
def root(tmp_path):
    return tmp_path / "checkpoints"


@pytest.fixture
def restart(tiny_model, root):
    """Closes the engine that it started last, and starts another on the same disk folder."""
    running = []

    def start(model="qwen3", config=None, **settings):
        while running:
            running.pop().close()
        if isinstance(model, str):
            model = tiny_model(model, script=None, config=config).path
        running.append(Driver(model, **{"kv_disk_dir": root, "kv_cache_min_tokens": 32} | settings))
        return running[0]

    yield start
    while running:
        running.pop().close()
