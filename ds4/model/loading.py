"""Building a model from its folder with mlx-lm's loader."""

import json
import tempfile
import textwrap
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import mlx.core as mx
from mlx import nn
from mlx.utils import tree_flatten
from mlx_lm import utils as mlx_lm_utils

from ds4.errors import ModelError
from ds4.model.architectures.classes import loader_config, model_classes
from ds4.model.architectures.wide_experts import widen_experts
from ds4.model.fit import check_fit
from ds4.model.source.config import read_json
from ds4.model.source.folder import ModelFolder

# How `Module.load_weights` begins its complaints.
_MISFITS = ("Missing ", "Received ", "Expected shape ")


@dataclass(frozen=True, kw_only=True)
class LoadedModel:
    module: nn.Module
    architecture: str
    parameters: int
    quantization: str | None
    """The format of most quantized weights, such as "4-bit" or "mxfp4"."""
    weight_bytes: int
    """In memory. The files are larger if they hold parts that text does not need."""


def load_model(
    folder: ModelFolder,
    trust_remote_code: bool,
    memory: int | None = None,
    divide: Callable[[nn.Module], None] = lambda module: None,
) -> LoadedModel:
    """Read all weights, if they fit in `memory`. Call it on the thread that will run the model.

    `divide` may drop parts of the model first, which are then never read.
    """
    check_fit(folder.name, folder.weight_bytes, memory)
    try:
        with _tidy_view(folder) as view:
            module, _ = mlx_lm_utils.load_model(
                view,
                lazy=True,
                get_model_classes=model_classes,
                trust_remote_code=trust_remote_code,
            )
            divide(module)
            if mx.default_device() == mx.cpu and widen_experts(module):
                name = f"{folder.name}, with its experts in float32 as a CPU needs them,"
                check_fit(name, weight_bytes(module), memory)
            mx.eval(module.parameters())
    except ModelError:
        raise
    except Exception as error:
        # Model files raise whatever a bad config value happens to cause.
        raise ModelError(_explain(folder, error)) from error
    return LoadedModel(
        module=module,
        architecture=str(folder.config.get("model_type", "custom")),
        parameters=mlx_lm_utils.get_total_parameters(module),
        quantization=_quantization(module),
        weight_bytes=weight_bytes(module),
    )


def weight_bytes(module: nn.Module) -> int:
    weights = tree_flatten(module.parameters(), destination={})
    assert isinstance(weights, dict)
    return sum(array.nbytes for array in weights.values())


@contextmanager
def _tidy_view(folder: ModelFolder) -> Iterator[Path]:
    """The folder as mlx-lm needs it, which reads every model*.safetensors and only plain JSON."""
    with tempfile.TemporaryDirectory(prefix="ds4-") as scratch:
        view = Path(scratch)
        (view / "config.json").write_text(json.dumps(loader_config(folder.config)))
        (view / "generation_config.json").write_text(json.dumps(folder.generation))
        if (modelopt := folder.path / "hf_quant_config.json").exists():
            (view / modelopt.name).write_text(json.dumps(read_json(modelopt)))
        for number, file in enumerate(folder.weight_files):
            (view / f"model-{number}.safetensors").symlink_to(file)
        # A model's own code may read any of its neighbours.
        for entry in folder.path.iterdir():
            if entry.suffix != ".safetensors" and not (view / entry.name).exists():
                (view / entry.name).symlink_to(entry)
        yield view


def _quantization(module: nn.Module) -> str | None:
    sizes: Counter[str] = Counter()
    for layer in module.modules():
        if hasattr(layer, "bits") and "weight" in layer:
            mode = getattr(layer, "mode", "affine")
            sizes[f"{layer.bits}-bit" if mode == "affine" else mode] += layer.weight.nbytes
    return sizes.most_common(1)[0][0] if sizes else None


def _explain(folder: ModelFolder, error: Exception) -> str:
    detail = textwrap.shorten(str(error), 200, placeholder=" ...")
    config = folder.path / "config.json"
    if isinstance(error, MemoryError) or "malloc" in detail:
        return f"{folder.name} does not fit in memory ({detail}); use a smaller or quantized model"
    if isinstance(error, ValueError) and detail.startswith(_MISFITS):
        return (
            f"the weights do not fit {config} ({detail}); "
            "take both from the same revision of the model"
        )
    return (
        f"cannot build the model that {config} describes ({type(error).__name__}: {detail}); "
        "check that file, or download the model again"
    )
