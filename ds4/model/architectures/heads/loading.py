"""Building a head from its folder, and attaching it to its target's runner."""

import textwrap
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import mlx.core as mx
from mlx.nn.layers.quantized import quantize
from mlx_lm.utils import infer_quant_config

from ds4.errors import ModelError
from ds4.model.architectures.heads import mtp_weights
from ds4.model.architectures.heads.dflash import DFlashHead
from ds4.model.architectures.heads.mtp import MtpHead
from ds4.model.architectures.heads.mtp_weights import Weights
from ds4.model.architectures.heads.target import MisfitError, Target
from ds4.model.architectures.wide_experts import widen_experts
from ds4.model.forward.runner import Runner
from ds4.model.forward.span import Span
from ds4.model.install_kernels import install_kernels
from ds4.model.source.config import head_kind
from ds4.model.source.source import ModelSource


def attach_mtp(source: ModelSource, runner: Runner) -> MtpHead:
    """From a head's own folder, or from the `mtp.` weights in a whole model's."""
    # Some converters put the head in a file of its own, beside the model's.
    files = sorted({*source.weight_files, *source.path.glob("*mtp*.safetensors")})
    source = replace(source, weight_files=tuple(files))
    with _refusing(source):
        weights: Weights = {}
        original = False
        for file in files:
            arrays, metadata = _read(file)
            if own := mtp_weights.within_model(arrays):
                weights |= own
                original |= metadata.get("format") != "mlx"
            elif head_kind(source.config) == "mtp":
                weights |= arrays
        if not weights:
            raise ModelError(
                f"{source.name} has no MTP weights; give the model's MTP head with --draft-model"
            )
        head = MtpHead(source, Target.of(runner.model))
        _install(head, mtp_weights.convert(weights, original), runner)
        mx.eval(head.draft(_trial_cache(runner), 0, 1, lambda _, row: mx.argmax(row, axis=-1)))
    return head


def attach_dflash(source: ModelSource, runner: Runner) -> DFlashHead:
    if head_kind(source.config) != "dflash":
        raise ModelError(
            f"{source.name} is not a DFlash drafter (its config.json has no dflash_config); "
            "give one with --draft-model"
        )
    with _refusing(source):
        head = DFlashHead(source, Target.of(runner.model))
        weights = {
            f"{name}.weight" if name.endswith("_codebook") else name: array
            for file in source.weight_files
            for name, array in _read(file)[0].items()
        }
        _install(head, weights, runner)
        mx.eval(head.denoise(_trial_cache(runner), 0, 1))
    return head


def _read(file: Path) -> tuple[Weights, dict[str, Any]]:
    """Lazily, so that a whole model's file costs only its header."""
    loaded: Any = mx.load(str(file), return_metadata=True)
    return loaded[0], loaded[1]


def _install(head: MtpHead | DFlashHead, weights: Weights, runner: Runner) -> None:
    quantize(
        head,
        class_predicate=lambda path, module: (
            f"{path}.scales" in weights and infer_quant_config(path, module, weights)
        ),
    )
    head.load_weights(list(weights.items()))
    # Mixing 16-bit types would promote the head, and its share of every cache, to 32 bits.
    head.set_dtype(head.target.dtype)
    if mx.default_device() == mx.cpu:
        widen_experts(head)
    head.eval()
    mx.eval(head.parameters())
    install_kernels(head, runner.ops)
    runner.attach(head)


def _trial_cache(runner: Runner) -> list[Any]:
    """For a first draft, so that a head which cannot run fails now and not in every request."""
    cache = runner.new_cache()
    runner.forward([Span(cache, (1, 2), 0)])
    return cache.head_layers


@contextmanager
def _refusing(source: ModelSource) -> Iterator[None]:
    try:
        yield
    except ModelError:
        raise
    except MisfitError as error:
        raise ModelError(
            f"{source.name} cannot draft for this model: {error}; use a head that was made for it"
        ) from error
    except Exception as error:
        # A bad config value or weight raises whatever it happens to cause.
        detail = textwrap.shorten(str(error), 200, placeholder=" ...")
        raise ModelError(
            f"cannot build the draft head in {source.path} ({type(error).__name__}: {detail}); "
            "check its config.json, or download it again"
        ) from error
