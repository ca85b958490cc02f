"""Turns linear layers that read the same input into one matrix product, and so one launch."""

import copy
from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate
from operator import is_
from typing import Any

import mlx.core as mx
from mlx.nn.layers.base import Module
from mlx.nn.layers.distributed import AllToShardedLinear, QuantizedAllToShardedLinear
from mlx.nn.layers.linear import Linear
from mlx.nn.layers.quantized import QuantizedLinear
from mlx_lm.models.switch_layers import QuantizedSwitchLinear, SwitchGLU, SwitchLinear

from ds4.kernels.layers import DECODE_ROWS
from ds4.model.patching import intercept

_SIBLINGS = (("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"), ("w1", "w3"))
_DENSE = (Linear, QuantizedLinear, AllToShardedLinear, QuantizedAllToShardedLinear)
_EXPERTS = (SwitchLinear, QuantizedSwitchLinear)
_PER_OUTPUT = {"weight", "scales", "biases", "bias"}
"""The parameters that have a row for each output."""


def merge(linears: Sequence[Any]) -> Module | None:
    """Returns a layer whose output is theirs side by side, or None if their formats differ.

    They keep working, but their parameters become views of its parameters, so no weight is held
    twice. The weights may still be lazy, and are evaluated here.
    """
    first, *others = map(_format, linears)
    if first is None or any(other != first for other in others):
        return None
    merged: Module = copy.copy(linears[0])
    axis = merged.weight.ndim - 2
    for name in _arrays(merged):
        merged[name] = mx.concatenate([linear[name] for linear in linears], axis)
        views = mx.split(merged[name], _cuts(linears), axis)
        mx.eval(views)
        for linear, view in zip(linears, views, strict=True):
            linear[name] = view
        # MLX would keep the old buffers for reuse, which would double the memory after all.
        mx.clear_cache()
    return merged


class Siblings:
    """Merged layers that the model's own code still calls one by one.

    The first call computes every output, and later calls with the same arguments collect theirs.
    That starts once the model has called them all with one input, and ends for good if it ever
    calls only some: a layer that borrows another's keys must not read weights for nothing.
    """

    def __init__(self, linears: Sequence[Module], merged: Module) -> None:
        self.linears = linears
        self.merged = merged
        self._cuts = _cuts(linears)
        # One layer's share of merged experts is not contiguous, so MLX would copy it at each call.
        self._always = type(merged) in _EXPERTS
        self._called_together = self._called_apart = False
        self._arguments: tuple[Any, ...] = ()
        self._waiting: dict[int, mx.array | None] = {}
        for index, linear in enumerate(linears):
            intercept(linear, partial(self._project, index))

    def _project(
        self, index: int, stock: Callable[..., Any], linear: Module, *args: Any, **kwargs: Any
    ) -> Any:
        if index not in self._waiting or not all(map(is_, args, self._arguments)):
            x = args[0]
            if x.size > DECODE_ROWS * x.shape[-1] and not self._always:
                # A launch is nothing beside a long product, and separate outputs are contiguous.
                return stock(linear, *args, **kwargs)
            self._arguments = args
            self._called_apart |= bool(self._waiting)
            if self._always or (self._called_together and not self._called_apart):
                outputs = mx.split(self.merged(*args, **kwargs), self._cuts, -1)
                self._waiting = dict(enumerate(outputs))
            else:
                self._waiting = dict.fromkeys(range(len(self.linears)))
        output = self._waiting.pop(index)
        if not self._waiting:
            self._called_together, self._arguments = True, ()
        return stock(linear, *args, **kwargs) if output is None else output


def merge_siblings(module: Module) -> list[Siblings]:
    """Merges the query, key and value layers of `module`, or its gate and up layers.

    Under mixed quantization, those that share a format are merged.
    """
    kinds = _EXPERTS if isinstance(module, SwitchGLU) else _DENSE
    found = []
    for names in _SIBLINGS:
        left = [module[name] for name in names if type(module.get(name)) in kinds]
        while left:
            alike = [linear for linear in left if _format(linear) == _format(left[0])]
            left = [linear for linear in left if _format(linear) != _format(alike[0])]
            if len(alike) > 1 and (merged := merge(alike)) is not None:
                found.append(Siblings(alike, merged))
    return found


def _format(linear: Any) -> object:
    """Equal for layers that can be merged, and None for one that cannot be merged with any."""
    if type(linear) not in (*_DENSE, *_EXPERTS) or not _PER_OUTPUT.issuperset(_arrays(linear)):
        return None
    axis = linear.weight.ndim - 2
    layout = {
        name: (linear[name].dtype, linear[name].shape[:axis], linear[name].shape[axis + 1 :])
        for name in _arrays(linear)
    }
    settings = [getattr(linear, name, None) for name in ("bits", "group_size", "mode")]
    return type(linear), layout, settings


def _arrays(linear: Module) -> list[str]:
    return [name for name, value in linear.items() if isinstance(value, mx.array)]


def _cuts(linears: Sequence[Any]) -> list[int]:
    return list(accumulate(linear.weight.shape[-2] for linear in linears[:-1]))
