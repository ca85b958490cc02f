"""Where ds4 keeps what it can make again."""

import os
from pathlib import Path

import platformdirs


def cache_folder() -> Path:
    return Path(os.environ.get("DS4_CACHE_DIR") or platformdirs.user_cache_dir("ds4"))


def quantized_folder() -> Path:
    return (cache_folder() / "models").absolute()


def checkpoint_folder(chosen: Path | None) -> Path:
    return (cache_folder() / "checkpoints" if chosen is None else chosen.expanduser()).absolute()
