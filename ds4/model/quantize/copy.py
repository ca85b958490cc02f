"""Quantizes a model, and keeps at 8 bits the tensors for which that is measured to pay."""

import shutil
import tempfile
from collections.abc import Collection
from dataclasses import dataclass, replace
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import Any

import mlx.core as mx
from mlx import nn
from mlx.utils import tree_unflatten

from ds4.chat.format import ChatFormat
from ds4.errors import ModelError, os_errors
from ds4.kernels.ops import Ops
from ds4.model.loading import explained, load_module, quantization
from ds4.model.quantize.divergence import Divergence, compare, fixed_tokens, streamed_logits
from ds4.model.quantize.sensitivity import WIDE_BITS, Trial, choose_wide
from ds4.model.quantize.writing import write_model
from ds4.model.source.download import Progress
from ds4.model.source.find import find_model
from ds4.model.source.kind import model_kind
from ds4.model.source.source import ModelSource
from ds4.model.source.tokenizer import load_tokenizer
from ds4.paths import quantized_folder

_FIXED_DATE = datetime(2025, 1, 1)
"""Some templates write the date into the prompt."""


@dataclass(frozen=True, kw_only=True)
class QuantizedCopy:
    name: str
    path: Path
    weight_bytes: int
    trials: list[Trial]
    plain: Divergence
    """With no tensor kept wide."""
    divergence: Divergence


def quantize(
    original: ModelSource, bits: int, ops: Ops, progress: Progress, widen: bool = True
) -> QuantizedCopy:
    """Writes NAME-Nbit among ds4's own models. An earlier copy is replaced only by a whole one."""
    if (kind := model_kind(original)) != "chat":
        raise ModelError(f"--bits is for chat models, and {original.name} is of the {kind} kind")
    if packed := quantization(load_module(original)):
        raise ModelError(f"{original.name} is already {packed}; quantize the original model")
    repository, _, revision = original.name.partition("@")
    name = "-".join(filter(None, (repository, revision.replace("/", "-"), f"{bits}bit")))
    folder = quantized_folder() / name
    with os_errors("write", folder, ModelError):
        folder.parent.mkdir(parents=True, exist_ok=True)
        # The catalogue skips hidden folders.
        with tempfile.TemporaryDirectory(dir=quantized_folder(), prefix=".") as scratch:
            copy = _Quantizer(original, bits, ops, progress, Path(scratch)).run(widen)
            if folder.exists():
                shutil.move(folder, Path(scratch, "earlier"))
            copy.path.rename(folder)
    return replace(copy, name=name, path=folder)


@dataclass(frozen=True)
class _Quantizer:
    original: ModelSource
    bits: int
    ops: Ops
    progress: Progress
    scratch: Path

    def run(self, widen: bool) -> QuantizedCopy:
        tokenizer = load_tokenizer(self.original)
        chats = ChatFormat(
            tokenizer, vocabulary=tokenizer.size, think=False, clock=lambda: _FIXED_DATE
        )
        # Tensors are chosen on one text and the copy is judged on another, to keep the figure fair.
        choosing, reporting = (fixed_tokens(chats, name) for name in ("choosing", "reporting"))
        copy = plain = self._write(self._quantized(self.bits), "plain", "quantizing")
        trials = self._trials(plain, choosing) if widen and self.bits < WIDE_BITS else []
        if wide := {path for trial in trials if trial.widened for path in trial.paths}:
            mixed = _with_parts(load_module(plain), self._quantized(WIDE_BITS), wide)
            copy = self._write(mixed, "mixed", "widening")
        self.progress("measuring the divergence", 0, 0)
        wanted = self._logits(load_module(self.original), reporting)
        divergences = [
            compare(wanted, self._logits(load_module(source), reporting))
            for source in ([plain, copy] if wide else [plain])
        ]
        return QuantizedCopy(
            name=copy.name,
            path=copy.path,
            weight_bytes=sum(file.stat().st_size for file in copy.weight_files),
            trials=trials,
            plain=divergences[0],
            divergence=divergences[-1],
        )

    def _quantized(self, bits: int) -> nn.Module:
        """Its weights are lazy: none is read or quantized until it is written."""
        module = load_module(self.original)
        # Some architectures know that a part, such as a router, must be wide or left alone.
        advice = getattr(module, "quant_predicate", None) or (lambda *_: True)

        def choose(path: str, part: Any) -> bool | dict[str, int]:
            if not hasattr(part, "to_quantized") or part.weight.shape[-1] % 32:
                return False
            own = advice(path, part)
            chosen = {"bits": bits, "group_size": 32 if part.weight.shape[-1] % 64 else 64}
            return bool(own) and chosen | (own if isinstance(own, dict) else {})

        with explained(self.original):
            nn.quantize(module, class_predicate=choose)
        if not quantization(module):
            raise ModelError(f"{self.original.name} has no tensor that can be quantized")
        return module

    def _write(self, module: nn.Module, name: str, status: str) -> ModelSource:
        try:
            write_model(module, self.original, self.scratch / name, partial(self.progress, status))
        except RuntimeError as error:
            raise ModelError(f"cannot write to {quantized_folder()} ({error})") from error
        return find_model(str(self.scratch / name), self.original.trusted)

    def _trials(self, plain: ModelSource, tokens: list[int]) -> list[Trial]:
        self.progress("finding the sensitive tensors", 0, 0)
        wanted = self._logits(load_module(self.original), tokens)
        whole = compare(wanted, self._logits(load_module(plain), tokens)).nats

        def share_removed(name: str, paths: Collection[str]) -> float:
            self.progress(f"trying {name}", 0, 0)
            trial = _with_parts(load_module(plain), load_module(self.original), paths)
            return 1 - compare(wanted, self._logits(trial, tokens)).nats / whole if whole else 0

        sizes = {
            path: part.scales.size * part.group_size
            for path, part in load_module(plain).named_modules()
            if "scales" in part and part.bits < WIDE_BITS
        }
        return choose_wide(sizes, self.bits, share_removed)

    def _logits(self, module: nn.Module, tokens: list[int]) -> mx.array:
        with explained(self.original):
            return streamed_logits(module, tokens, self.ops)


def _with_parts(module: nn.Module, donor: nn.Module, paths: Collection[str]) -> nn.Module:
    """Gives `module` the donor's parts at these paths."""
    parts = [(path, part) for path, part in donor.named_modules() if path in paths]
    module.update_modules(tree_unflatten(parts))
    return module
