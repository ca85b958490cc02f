"""Turns the name that a user gives into a checked ModelSource."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import mlx.core as mx

from ds4.errors import ModelError
from ds4.model.library.catalogue import Catalogue
from ds4.model.source.config import check_config, head_kind
from ds4.model.source.hub import UnknownModelError, fetch, hub_name
from ds4.model.source.source import ModelSource
from ds4.model.source.weight_files import find_weight_files, gguf_error
from ds4.settings import Settings

METAL_DEFAULT = "mlx-community/Qwen3.5-4B-MLX-4bit"
CPU_DEFAULT = "HuggingFaceTB/SmolLM2-135M-Instruct"


def default_model() -> str:
    return METAL_DEFAULT if mx.metal.is_available() else CPU_DEFAULT


def find_model(
    name: str | None,
    trusted: bool,
    *,
    or_head: bool = False,
    budget_bytes: int | None = None,
    model_dirs: Sequence[Path] = (),
) -> ModelSource:
    """Opens a folder, a local model, or a hub model, which is downloaded if it fits.

    It reads no weights.
    """
    name = default_model() if name is None else name
    name, path = _locate(name, trusted, budget_bytes, Catalogue(model_dirs))
    weight_files = find_weight_files(path)
    source = replace(ModelSource.read(path, trusted), name=name, weight_files=weight_files)
    check_config(source.config, path, trusted)
    if head_kind(source.config) and not or_head:
        raise ModelError(
            f"{name} is a draft head, not a whole model; "
            "give it with --draft-model and --spec-type auto, beside the model it was made for"
        )
    return source


def find_for(
    settings: Settings, name: str | None, *, or_head: bool = False, budget_bytes: int | None = None
) -> ModelSource:
    """`find_model`, with the trust and the folders that `settings` give."""
    trusted, folders = settings.trust_remote_code, settings.model_dirs
    return find_model(name, trusted, or_head=or_head, budget_bytes=budget_bytes, model_dirs=folders)


def _locate(
    name: str, trusted: bool, budget_bytes: int | None, catalogue: Catalogue
) -> tuple[str, Path]:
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
    entry = catalogue.entry(name)
    # Another program's unfinished download must not hide the hub's model of that name.
    if (
        entry
        and entry.origin != "hub"
        and ("/" not in name or catalogue.find(name) or any(entry.path.glob("*.gguf")))
    ):
        return entry.name, entry.path
    try:
        name = hub_name(entry.name if entry else catalogue.expand(name))
        return name, fetch(name, trusted, budget_bytes)
    except UnknownModelError as error:
        raise ModelError(f"{error}{catalogue.suggestion(name)}") from error
