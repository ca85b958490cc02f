"""Changing a model folder's files the way downloads, converters and editors do."""

import json
from pathlib import Path

import pytest
from safetensors.numpy import load_file, save_file

from ds4.errors import ModelError
from ds4.model.prepare import prepare_model
from ds4.model.source.find import find_model
from ds4.settings import Settings

INDEX = "model.safetensors.index.json"


def prepared(name, trust_remote_code: bool = False, **settings):
    """The model on stock ops, loaded as the engine loads it."""
    source = find_model(str(name), trust_remote_code)
    return prepare_model(source, Settings(kernels="off", **settings))


def refusal(name, trust_remote_code: bool = False) -> str:
    """The one line with which ds4 refuses to load a model."""
    with pytest.raises(ModelError) as raised:
        prepared(name, trust_remote_code)
    assert "\n" not in str(raised.value)
    return str(raised.value)


def edit_config(folder: Path, **changes) -> None:
    """None removes an entry."""
    path = folder / "config.json"
    config = json.loads(path.read_text()) | changes
    path.write_text(json.dumps({key: value for key, value in config.items() if value is not None}))


def write_index(folder: Path, files) -> None:
    weight_map = {f"tensor{number}": file for number, file in enumerate(files)}
    (folder / INDEX).write_text(json.dumps({"weight_map": weight_map}))


def split_weights(folder: Path, names=None, index: bool = True) -> list[str]:
    """Replace model.safetensors with shards, two by default."""
    names = names or shard_names(2)
    tensors = list(load_file(folder / "model.safetensors").items())
    (folder / "model.safetensors").unlink()
    for number, name in enumerate(names):
        save_file(dict(tensors[number :: len(names)]), folder / name)
    if index:
        write_index(folder, names)
    return names


def shard_names(total: int) -> list[str]:
    return [f"model-{number:05}-of-{total:05}.safetensors" for number in range(1, total + 1)]
