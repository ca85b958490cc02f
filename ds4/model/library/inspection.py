"""Describes the model in a folder from its small files and its weights' headers."""

import json
import math
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Any

from ds4.errors import ModelError
from ds4.model.architectures.towers.loading import has_tower
from ds4.model.library.local_model import LocalModel
from ds4.model.library.places import Entry
from ds4.model.source.config import check_config, head_kind
from ds4.model.source.hub import TOWER, has_vocabulary, lacks_files
from ds4.model.source.kind import model_kind
from ds4.model.source.source import ModelSource
from ds4.model.source.weight_files import find_weight_files


def inspect_entry(entry: Entry) -> LocalModel | str:
    """The model, or why the folder holds none. It is read again only if its files have changed."""
    stamps = []
    with suppress(OSError):
        for file in sorted(entry.path.iterdir()):
            with suppress(OSError):
                status = file.stat()
                stamps.append((file.name, status.st_size, status.st_ctime_ns))
    return _inspect(entry, tuple(stamps))


@lru_cache(maxsize=4096)
def _inspect(entry: Entry, _stamps: object) -> LocalModel | str:
    try:
        return _describe(entry)
    except (ModelError, OSError) as error:
        return str(error)


def _describe(entry: Entry) -> LocalModel:
    if entry.origin == "hub" and lacks_files(entry.name, entry.path):
        raise ModelError(f"{entry.name} is incomplete; run `ds4 pull {entry.name}`")
    files = find_weight_files(entry.path)
    source = replace(ModelSource.read(entry.path), name=entry.name)
    check_config(source.config, entry.path, trusted=True)
    if head_kind(source.config):
        raise ModelError(f"{entry.name} is a draft head, for --draft-model")
    if not has_vocabulary(entry.path):
        raise ModelError(f"{entry.path} has no tokenizer.json or tokenizer.model")
    stored = {name: tensor for file in files for name, tensor in _header(file).items()}
    stored.pop("__metadata__", None)
    tensors = {name: tensor for name, tensor in stored.items() if not TOWER.search(name)}
    packing = source.config.get("quantization") or source.config.get("quantization_config")
    packing = packing if isinstance(packing, dict) else {}
    return LocalModel(
        name=entry.name,
        path=entry.path,
        kind=model_kind(source),
        weight_bytes=sum(
            end - start for start, end in (t["data_offsets"] for t in tensors.values())
        ),
        modified=max(file.stat().st_mtime for file in files),
        architecture=str(source.config.get("model_type", "custom")),
        context=source.context,
        quantization=_format_name(packing),
        parameters=_count_parameters(tensors, packing),
        origin=entry.origin,
        sees=has_tower(source, stored),
    )


def _header(file: Path) -> dict[str, Any]:
    with file.open("rb") as stream:
        return dict(json.loads(stream.read(int.from_bytes(stream.read(8), "little"))))


def _format_name(packing: dict[str, Any]) -> str | None:
    mode = packing.get("mode", "affine")
    if "bits" in packing:
        return f"{packing['bits']}-bit" if mode == "affine" else str(mode)
    return packing.get("quant_method")


def _count_parameters(tensors: dict[str, Any], packing: dict[str, Any]) -> int:
    count = 0
    for name, tensor in tensors.items():
        layer, _, part = name.rpartition(".")
        if f"{layer}.scales" not in tensors or part == "bias":
            count += math.prod(tensor["shape"])
        elif part == "scales":
            # A quantized matrix has one scale for each group of weights.
            own = packing.get(layer)
            group_size = (own if isinstance(own, dict) else packing).get("group_size")
            count += math.prod(tensor["shape"]) * (group_size if type(group_size) is int else 64)
    return count
