"""Finds a model's vision tower among its weights, without reading it."""

import re
import textwrap
from collections.abc import Iterable
from typing import Any

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from ds4.model.architectures.heads.target import Target
from ds4.model.architectures.towers import gemma4, qwen3_5, smolvlm
from ds4.model.architectures.towers.tower import Pieces, Tower
from ds4.model.forward.probe import Packing
from ds4.model.forward.runner import Runner
from ds4.model.install_kernels import install_kernels
from ds4.model.loading import load_weights, weight_bytes
from ds4.model.source.config import read_json
from ds4.model.source.source import ModelSource
from ds4.tokens import VisionFamily

_TOWERS: dict[str, type[smolvlm.SmolVlmTower | qwen3_5.QwenTower | gemma4.GemmaTower]] = {
    **dict.fromkeys(smolvlm.MODEL_TYPES, smolvlm.SmolVlmTower),
    **dict.fromkeys(qwen3_5.MODEL_TYPES, qwen3_5.QwenTower),
    **dict.fromkeys(gemma4.MODEL_TYPES, gemma4.GemmaTower),
}


class Vision:
    """A tower that fits a runner's model. Its weights stay in their files until it first runs."""

    def __init__(self, tower: Tower, source: ModelSource, runner: Runner) -> None:
        self.family = tower.family
        self.weight_bytes = weight_bytes(tower)
        self.splicing = tower.splicing(Target.of(runner.model).trunk)
        self._tower = tower
        self._ops = runner.ops
        self._needs_kernels = runner.ops.speeds_up_layers
        settings = processor_settings(source)
        mean, deviation = tower.mean_and_deviation
        self._mean = np.array(settings.get("image_mean", mean), np.float32)
        self._deviation = np.array(settings.get("image_std", deviation), np.float32)

    def encode(self, pixels: NDArray[np.uint8], grid: tuple[int, int]) -> Pieces:
        """Gives a row of features for each place of the grid."""
        if self._needs_kernels:
            install_kernels(self._tower, self._ops)
            self._needs_kernels = False
        normalized = (pixels / np.float32(255) - self._mean) / self._deviation
        return self._tower.encode(self._tower.cut(normalized, grid), self._ops)


def vision_family(source: ModelSource) -> VisionFamily | None:
    """What the config alone promises. Only `find_vision` checks the weights."""
    kind = _TOWERS.get(str(source.config.get("model_type")))
    return kind.family if kind and source.config.get("vision_config") else None


def has_tower(source: ModelSource, tensor_names: Iterable[str]) -> bool:
    """Whether the config promises a tower that ds4 can use, and its weights were kept."""
    if vision_family(source) is None:
        return False
    prefix = _TOWERS[source.config["model_type"]].prefix
    return any(re.match(prefix, name) for name in tensor_names)


def find_vision(source: ModelSource, runner: Runner) -> Vision | str:
    """The model's tower, or else a clause that says why it cannot see. Never raises."""
    if not source.config.get("vision_config"):
        return "it has no vision tower"
    architecture = source.config.get("model_type")
    if (kind := _TOWERS.get(str(architecture))) is None:
        return (
            f"ds4 cannot use the vision tower of the architecture {architecture!r}, "
            "only those of SmolVLM, Qwen3.5 and Gemma 4"
        )
    try:
        if not (weights := _weights(source, kind)):
            return "its vision tower was left out when its weights were converted"
        tower = kind(source.config)
        load_weights(tower, tower.sanitize(weights))
        vision = Vision(tower, source, runner)
    except Exception as error:
        detail = textwrap.shorten(f"{type(error).__name__}: {error}", 200, placeholder=" ...")
        return f"ds4 cannot use its vision tower, whose weights do not fit its config ({detail})"
    changes_attention = vision.splicing.bidirectional or vision.splicing.frequencies is not None
    if changes_attention and runner.packing is not Packing.ROUTED:
        return "ds4 cannot use its vision tower, because its attention failed the batching probe"
    return vision


def _weights(source: ModelSource, kind: type[Tower]) -> dict[str, mx.array]:
    weights = {}
    for file in source.weight_files:
        arrays: Any = mx.load(str(file), format="safetensors")
        for name, array in arrays.items():
            if found := re.match(kind.prefix, name):
                name = name[found.end() :]
                for old, new in kind.renames.items():
                    name = re.sub(old, new, name)
                weights[name] = array
    return weights


def processor_settings(source: ModelSource) -> dict[str, Any]:
    """Newer models nest them in processor_config.json."""
    old, new = (source.path / f"{name}_config.json" for name in ("preprocessor", "processor"))
    nested = read_json(new).get("image_processor") if new.exists() else None
    return nested or (read_json(old) if old.exists() else {})
