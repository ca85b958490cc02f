"""Builds a model's module with mlx-lm's loader, and describes its weights."""

import textwrap
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import mlx.core as mx
from mlx import nn
from mlx.utils import tree_flatten
from mlx_lm.utils import infer_quant_config, load_model

from ds4.errors import ModelError
from ds4.model.architectures.classes import encoder_classes, loader_config, model_classes
from ds4.model.source.kind import model_kind
from ds4.model.source.source import ModelSource

# How `Module.load_weights` begins its complaints.
_MISFITS = ("Missing ", "Received ", "Expected shape ")


def load_module(source: ModelSource) -> nn.Module:
    """The weights stay in their files until they are evaluated."""
    classes = model_classes if model_kind(source) == "chat" else encoder_classes
    with explained(source), source.clean_folder() as folder:
        return load_model(
            folder,
            lazy=True,
            model_config=loader_config(source.config),
            get_model_classes=classes,
            trust_remote_code=source.trusted,
        )[0]


def load_weights(module: nn.Module, weights: dict[str, mx.array]) -> None:
    """For a module that is built by hand. The parts for which there are scales become quantized."""

    def packing(path: str, part: nn.Module) -> Any:
        return f"{path}.scales" in weights and infer_quant_config(path, part, weights)

    nn.quantize(module, class_predicate=packing)
    module.load_weights(list(weights.items()))


def weight_bytes(module: nn.Module) -> int:
    return sum(array.nbytes for array in dict(tree_flatten(module.parameters())).values())


def quantization(module: nn.Module) -> str | None:
    """The format of most quantized weights, such as "4-bit" or "mxfp4"."""
    sizes: Counter[str] = Counter()
    for layer in module.modules():
        if hasattr(layer, "bits") and "weight" in layer:
            mode = getattr(layer, "mode", "affine")
            sizes[f"{layer.bits}-bit" if mode == "affine" else mode] += layer.weight.nbytes
    return sizes.most_common(1)[0][0] if sizes else None


@contextmanager
def explained(source: ModelSource) -> Iterator[None]:
    """Turns any error into a ModelError, since a bad config value can cause every kind."""
    try:
        yield
    except ModelError:
        raise
    except Exception as error:
        raise ModelError(_explain(source, error)) from error


def _explain(source: ModelSource, error: Exception) -> str:
    detail = textwrap.shorten(str(error), 200, placeholder=" ...")
    config = source.path / "config.json"
    if isinstance(error, MemoryError) or "malloc" in detail:
        return f"{source.name} does not fit in memory ({detail}); use a smaller or quantized model"
    if isinstance(error, ValueError) and detail.startswith(_MISFITS):
        return (
            f"the weights do not fit {config} ({detail}); "
            "take both from the same revision of the model"
        )
    return (
        f"cannot build the model that {config} describes ({type(error).__name__}: {detail}); "
        "check that file, or download the model again"
    )
