"""Turns the name that a user gives into a checked ModelSource."""

import os
from dataclasses import replace
from pathlib import Path

import mlx.core as mx
from huggingface_hub.errors import HFValidationError
from huggingface_hub.utils import validate_repo_id  # type: ignore[attr-defined]

from ds4.errors import ModelError
from ds4.model.source.config import check_config, head_kind
from ds4.model.source.hub import fetch
from ds4.model.source.source import ModelSource
from ds4.model.source.weight_files import find_weight_files, gguf_error

METAL_DEFAULT = "mlx-community/Qwen3.5-4B-MLX-4bit"
CPU_DEFAULT = "HuggingFaceTB/SmolLM2-135M-Instruct"


def default_model() -> str:
    return METAL_DEFAULT if mx.metal.is_available() else CPU_DEFAULT


def find_model(
    name: str | None, trusted: bool, *, or_head: bool = False, budget_bytes: int | None = None
) -> ModelSource:
    """Opens a folder, or else a hub model, which is downloaded if it fits. Reads no weights."""
    name, path = _locate(default_model() if name is None else name, trusted, budget_bytes)
    weight_files = find_weight_files(path)
    source = replace(ModelSource.read(path, trusted), name=name, weight_files=weight_files)
    check_config(source.config, path, trusted)
    if head_kind(source.config) and not or_head:
        raise ModelError(
            f"{name} is a draft head, not a whole model; "
            "give it with --draft-model and --spec-type auto, beside the model it was made for"
        )
    return source


def _locate(name: str, trusted: bool, budget_bytes: int | None) -> tuple[str, Path]:
    if not name.strip():
        raise ModelError("the model's name is empty; give a folder or a hub name (owner/model)")
    # pathlib would resolve a link, losing its name, and raises on an unknown ~user or a long name.
    path = Path(os.path.abspath(os.path.expanduser(name)))  # noqa: PTH100, PTH111
    if os.path.isdir(path):  # noqa: PTH112
        return path.name, path
    if path.suffix.lower() == ".gguf":
        raise gguf_error(name)
    if os.path.exists(path):  # noqa: PTH110
        raise ModelError(f"{path} is a file; name the model's folder instead")
    try:
        validate_repo_id(name)
    except HFValidationError as error:
        raise ModelError(
            f"{name!r} is neither a folder nor a hub name (owner/model); check the spelling"
        ) from error
    return name, fetch(name, trusted, budget_bytes)
