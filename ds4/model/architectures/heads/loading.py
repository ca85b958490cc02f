"""Builds a draft head from its files, and attaches it to its target's runner."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import mlx.core as mx

from ds4.errors import ModelError
from ds4.model.architectures.experts import Weights, widen_experts
from ds4.model.architectures.heads import mtp_weights
from ds4.model.architectures.heads.dflash import DFlashHead
from ds4.model.architectures.heads.mtp import MtpHead
from ds4.model.architectures.heads.target import MisfitError, Target
from ds4.model.forward.runner import Runner
from ds4.model.forward.span import Span
from ds4.model.install_kernels import install_kernels
from ds4.model.loading import explained, load_weights
from ds4.model.source.config import head_kind
from ds4.model.source.source import ModelSource


def attach_mtp(source: ModelSource, runner: Runner) -> MtpHead:
    """Takes a head's own folder, or a whole model that has `mtp.` weights."""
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
    """Returns lazy arrays and the metadata, so a whole model's file costs only its header."""
    loaded: Any = mx.load(str(file), return_metadata=True)
    return loaded[0], loaded[1]


def _install(head: MtpHead | DFlashHead, weights: Weights, runner: Runner) -> None:
    load_weights(head, weights)
    # Mixing 16-bit types would promote the head, and its share of every cache, to 32 bits.
    head.set_dtype(head.target.dtype)
    widen_experts(head)
    head.eval()
    mx.eval(head.parameters())
    install_kernels(head, runner.ops)
    runner.attach(head)


def _trial_cache(runner: Runner) -> list[Any]:
    """A cache for a trial draft, which makes a head that cannot run fail at load."""
    cache = runner.new_cache()
    runner.forward([Span(cache, (1, 2), 0)])
    return cache.head_layers


@contextmanager
def _refusing(source: ModelSource) -> Iterator[None]:
    with explained(source):
        try:
            yield
        except MisfitError as error:
            raise ModelError(
                f"{source.name} cannot draft for this model: {error}; use a head made for it"
            ) from error
