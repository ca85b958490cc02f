"""Trained models from the Hugging Face hub, and quantized copies of them."""

import os
import tempfile
from pathlib import Path

import mlx.core as mx
import pytest
from filelock import FileLock
from huggingface_hub import snapshot_download
from mlx.utils import tree_flatten
from mlx_lm import utils

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMOLLM3 = "HuggingFaceTB/SmolLM3-3B"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
E5 = "intfloat/e5-small-v2"
CROSS_ENCODER = "cross-encoder/ms-marco-MiniLM-L6-v2"

_FILES = ["*.json", "*.jinja", "model*.safetensors", "merges.txt", "vocab.txt"]


def download(name):
    """The model's folder. Outside CI, a hub that cannot be reached skips the test."""
    for cached_only in (True, False):
        try:
            folder = Path(
                snapshot_download(name, allow_patterns=_FILES, local_files_only=cached_only)
            )
        except Exception as error:
            failure = error
        else:
            if any(folder.glob("*.safetensors")):
                return folder
            failure = FileNotFoundError(f"{folder} has no weights")
    if os.environ.get("CI") == "true":
        raise failure
    pytest.skip(f"{name} cannot be downloaded: {failure}")


def quantized(original, folder, bits):
    """Returns `folder`, after writing a quantized copy there if it has none."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(folder.parent / "lock"):
        if not folder.exists():
            with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
                _convert(original, Path(scratch, "model"), bits)
                Path(scratch, "model").rename(folder)
    return folder


def _convert(original, folder, bits):
    model, tokenizer, config = utils.load(str(original), return_config=True, lazy=True)
    model, config = utils.quantize_model(model, config, group_size=64, bits=bits)
    # One tensor at a time, so that the original weights are never all in memory.
    for _, tensor in tree_flatten(model.parameters()):
        mx.eval(tensor)
    utils.save(folder, original, model, tokenizer, config)
