"""The one path from a model's files to a runner. Every command and every rank takes it."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

import mlx.core as mx
from mlx import nn
from mlx_lm.utils import get_total_parameters

from ds4.errors import ModelError
from ds4.kernels.ops import Ops
from ds4.kernels.selection import select_ops
from ds4.model.adapter import apply_adapter
from ds4.model.architectures.experts import widen_experts
from ds4.model.forward.runner import Runner
from ds4.model.install_kernels import install_kernels
from ds4.model.loading import explained, load_module, quantization, weight_bytes
from ds4.model.memory import check_fit, memory_budget
from ds4.model.source.kind import model_kind
from ds4.model.source.source import ModelSource
from ds4.model.state.quantized import quantize_caches
from ds4.settings import Settings


@dataclass(frozen=True, kw_only=True)
class PreparedModel:
    runner: Runner
    architecture: str
    parameters: int
    """Of the whole model, even where this process holds only a part."""
    quantization: str | None
    weight_bytes: int
    """In this process's memory. Parts that text does not need, such as a tower, are not read."""


class Placement:
    """The whole model in this process. A cluster's rank overrides these to hold a part."""

    def shard(self, module: nn.Module, name: str) -> str:
        """Drops the weights that other processes hold. Returns a name for what is left."""
        return name

    def together(self) -> AbstractContextManager[None]:
        """Raises in every process if the block fails in any."""
        return nullcontext()

    def probe(self, module: nn.Module, ops: Ops) -> Runner:
        return Runner(module, ops)


def prepare_model(
    source: ModelSource,
    settings: Settings,
    placement: Placement | None = None,
    ops: Ops | None = None,
) -> PreparedModel:
    """Load, adapt, quantize, shard, install kernels, probe.

    Call it on the thread that will run the model. No weight is read until the model has its
    final shape and is known to fit. A draft model passes the `ops` of its target.
    """
    placement = placement or Placement()
    with placement.together():
        if (kind := model_kind(source)) != "chat":
            raise ModelError(f"{source.name} cannot chat, since it is a model of the {kind} kind")
        module = load_module(source)
        parameters = get_total_parameters(module)
        name = _adapt(module, source.name, settings)
        if settings.kv_bits:
            quantize_caches(module, settings.kv_bits, source.name)
        ops = ops or select_ops(settings)
        with explained(source):
            name = placement.shard(module, name)
            size = weight_bytes(module)
            check_fit(name, size, memory_budget(settings))
            install_kernels(module, ops)
            _read_weights(module)
    return PreparedModel(
        runner=placement.probe(module, ops),
        architecture=str(source.config.get("model_type", "custom")),
        parameters=parameters,
        quantization=quantization(module),
        weight_bytes=size,
    )


def _adapt(module: nn.Module, name: str, settings: Settings) -> str:
    """Changes to the weights go here. Returns the model's name, with any that affect its size."""
    if settings.adapter:
        apply_adapter(module, settings.adapter, name)
    if widen_experts(module):
        return f"{name}, with its experts in float32 as a CPU needs them,"
    return name


def _read_weights(module: nn.Module) -> None:
    # A sharded tensor is read whole and then cut, so a layer at a time keeps the peak low.
    for layer in module.layers:
        mx.eval(layer.parameters())
    mx.eval(module.parameters())
