"""Writes a module as a model folder that mlx-lm can load, a tensor at a time."""

import json
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import mlx.core as mx
from mlx import nn
from mlx.utils import tree_flatten

from ds4.model.source.hub import TOWER
from ds4.model.source.source import ModelSource
from ds4.model.source.weight_files import INDEX

SHARD_BYTES = 256 << 20
"""A shard is in memory until it is written, so this bounds what a copy takes."""

_SMALL_SUFFIXES = (".json", ".jsonl", ".jinja", ".txt", ".model", ".tiktoken", ".py")


def write_model(
    module: nn.Module, source: ModelSource, folder: Path, report: Callable[[int, int], None]
) -> None:
    """Empties `module`, whose weights should be lazy. Reports the bytes done and their total."""
    folder.mkdir()
    _copy_small_files(source.path, folder)
    formats = {
        path: {"group_size": part.group_size, "bits": part.bits, "mode": part.mode}
        for path, part in module.named_modules()
        if "scales" in part
    }
    narrowest = min(formats.values(), key=lambda own: (own["bits"], -own["group_size"]))
    packing = narrowest | {path: own for path, own in formats.items() if own != narrowest}
    config = source.config | {"quantization": packing, "quantization_config": packing}
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    tensors = _tower(source) | dict(tree_flatten(module.parameters()))
    for part in module.modules():
        part.clear()
    _write_shards(tensors, folder, report)


def _tower(source: ModelSource) -> dict[str, Any]:
    """The language model leaves out a vision or audio tower, which the copy keeps as it is."""
    files: list[Any] = [mx.load(str(file)) for file in source.weight_files]
    return {name: file[name] for file in files for name in file if TOWER.search(name)}


def _copy_small_files(original: Path, folder: Path) -> None:
    for file in [*original.iterdir(), *original.glob("additional_chat_templates/*")]:
        if file.suffix in _SMALL_SUFFIXES and file.is_file():
            target = folder / file.relative_to(original)
            target.parent.mkdir(exist_ok=True)
            shutil.copyfile(file, target)


def _write_shards(
    tensors: dict[str, Any], folder: Path, report: Callable[[int, int], None]
) -> None:
    shards: list[list[str]] = []
    free_bytes = done = 0
    for name in tensors:
        if tensors[name].nbytes > free_bytes:
            shards.append([])
            free_bytes = SHARD_BYTES
        shards[-1].append(name)
        free_bytes -= tensors[name].nbytes
    total = sum(tensor.nbytes for tensor in tensors.values())
    places: dict[str, str] = {}
    for number, names in enumerate(shards, 1):
        for name in names:
            mx.eval(tensors[name])
            done += tensors[name].nbytes
            report(done, total)
            mx.clear_cache()
        file = f"model-{number:05}-of-{len(shards):05}.safetensors"
        places |= dict.fromkeys(names, file)
        mx.save_safetensors(
            str(folder / file), {name: tensors.pop(name) for name in names}, {"format": "mlx"}
        )
    index = {"metadata": {"total_size": total}, "weight_map": places}
    (folder / INDEX).write_text(json.dumps(index, indent=2))
