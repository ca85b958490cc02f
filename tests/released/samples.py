"""Where the release's files are, and how to put its models back as it saw them."""

import json
import os
import shutil
from pathlib import Path

SAMPLES = Path(__file__).with_name("version_1")
PROMPT = [(3 * i * i + i) % 199 + 1 for i in range(40)]
"""The release computed these tokens on each model, and saved their checkpoint."""
MIN_TOKENS = 16

_WEIGHTS_TIME_NS = 1_700_000_000 * 10**9


def recorded(name):
    return json.loads((SAMPLES / f"{name}.json").read_text())


def restore_model(kind, parent):
    """A copy of a sample model. The time of its weights is part of the checkpoints' key."""
    folder = shutil.copytree(SAMPLES / "models" / kind, parent / kind)
    shutil.copytree(SAMPLES / "models" / "tokenizer", folder, dirs_exist_ok=True)
    os.utime(folder / "model.safetensors", ns=(_WEIGHTS_TIME_NS, _WEIGHTS_TIME_NS))
    return folder
