"""From the name that a user gives to a checked folder of model files."""

import logging
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import mlx.core as mx
from huggingface_hub.errors import HFValidationError
from huggingface_hub.utils import validate_repo_id  # type: ignore[attr-defined]

from ds4.errors import ModelError
from ds4.model.source.config import context_length, head_kind, read_config, read_json
from ds4.model.source.hub import fetch
from ds4.model.source.weight_files import find_weight_files, gguf_error

logger = logging.getLogger(__name__)

METAL_DEFAULT = "mlx-community/Qwen3.5-4B-MLX-4bit"
CPU_DEFAULT = "HuggingFaceTB/SmolLM2-135M-Instruct"


@dataclass(frozen=True, kw_only=True)
class ModelFolder:
    name: str
    """The hub name, or the last part of the folder's path."""
    path: Path
    config: dict[str, Any]
    generation: dict[str, Any]
    """generation_config.json, or nothing."""
    weight_files: tuple[Path, ...]
    weight_bytes: int
    context: int | None
    """The model's own limit, if its config states one."""


def default_model() -> str:
    return METAL_DEFAULT if mx.metal.is_available() else CPU_DEFAULT


def find_model(
    name: str | None, trust_remote_code: bool, *, or_head: bool = False, memory: int | None = None
) -> ModelFolder:
    """Open a folder, or else a hub model, which is downloaded if it fits. Reads no weights."""
    name, path = _locate(default_model() if name is None else name, trust_remote_code, memory)
    weight_files = find_weight_files(path)
    config = read_config(path, trust_remote_code)
    if head_kind(config) and not or_head:
        raise ModelError(
            f"{name} is a draft head, not a whole model; "
            "give it with --draft-model and --spec-type auto, beside the model it was made for"
        )
    return ModelFolder(
        name=name,
        path=path,
        config=config,
        generation=_read_generation(path / "generation_config.json"),
        weight_files=weight_files,
        weight_bytes=sum(file.stat().st_size for file in weight_files),
        context=context_length(config),
    )


def _locate(name: str, trust_remote_code: bool, memory: int | None) -> tuple[str, Path]:
    if not name.strip():
        raise ModelError("the model's name is empty; give a folder or a hub name (owner/model)")
    # Unlike their pathlib twins, these keep a link's own name and accept any text.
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
    return name, fetch(name, trust_remote_code, memory)


def _read_generation(path: Path) -> dict[str, Any]:
    if not path.exists():
        return {}
    try:
        return read_json(path)
    except ModelError as error:
        logger.warning("Ignoring the model's generation defaults: %s", error)
        return {}
