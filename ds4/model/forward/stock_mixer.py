"""Runs any of mlx-lm's recurrent layers, by its own code, on stacked state.

Nearly all of a layer's weights are in the projections that read its input and the one that gives
its output. Those treat tokens apart, so they are found by watching a call, and are run once for
the whole pass. The layer's code then gets stand-ins for them.
"""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx.nn.layers import distributed
from mlx_lm.models.cache import ArraysCache

from ds4.kernels.layers import Offset
from ds4.model.forward.recurrence import Recurrence
from ds4.model.forward.views import Masks
from ds4.model.state.stack import LayerState, compacted

_LINEAR = (
    nn.Linear,
    nn.QuantizedLinear,
    distributed.AllToShardedLinear,
    distributed.ShardedToAllLinear,
    distributed.QuantizedAllToShardedLinear,
    distributed.QuantizedShardedToAllLinear,
)

_StandIns = dict[str, Callable[[mx.array], mx.array]]


@dataclass(frozen=True, slots=True)
class _Projections:
    """Names of the layer's children."""

    inputs: tuple[str, ...] = ()
    output: str | None = None


class StockMixer:
    def __init__(self, layer: nn.Module, stock: Callable[..., Any]) -> None:
        """`stock(layer, ...)` is the layer's own call."""
        self._layer = layer
        self._stock = stock
        self._projections: _Projections | None = None

    def __call__(self, recurrence: Recurrence, cache: Any, arguments: dict[str, Any]) -> mx.array:
        """`arguments` are those of the layer's call by name, starting with its input."""
        (input_name, hidden), *rest = arguments.items()
        # No sequence in a stack is padded, so there is nothing to mask.
        others = {name: None if isinstance(value, Masks) else value for name, value in rest}
        call = partial(self._call, input_name, others)
        if self._projections is None:
            self._projections = self._find_projections(call, hidden, len(cache.cache))
        projections = self._projections

        def core(
            inputs: Sequence[mx.array], before: LayerState, position: Offset
        ) -> tuple[mx.array, LayerState]:
            own, *projected = inputs
            pairs = zip(projections.inputs, projected, strict=True)
            stand_ins: _StandIns = {name: partial(_known, result) for name, result in pairs}
            if projections.output is not None:
                stand_ins[projections.output] = lambda x: x
            output, after = call(stand_ins, own, before, position)
            # Some layers keep a slice of their input, which would keep a whole chunk alive.
            return output, compacted(after) if own.shape[1] > 1 else after

        inputs = [hidden, *(self._layer[name](hidden) for name in projections.inputs)]
        mixed = recurrence.run(cache, core, inputs)
        return mixed if projections.output is None else self._layer[projections.output](mixed)

    def _call(
        self,
        input_name: str,
        others: dict[str, Any],
        stand_ins: _StandIns,
        hidden: mx.array,
        before: LayerState,
        position: Offset,
    ) -> tuple[mx.array, LayerState]:
        # A layer may keep a compiled function on itself, and a copy would compile it again.
        layer = copy.copy(self._layer) if stand_ins else self._layer
        dict.update(layer, stand_ins)
        cache: Any = ArraysCache(len(before))
        # Fresh handles, in case the layer assigns into its state.
        cache.cache = [copy.copy(part) for part in before]
        arguments = others | {input_name: hidden, "cache": cache}
        if "offset" in arguments:
            arguments["offset"] = position
        output = self._stock(layer, **arguments)
        if not isinstance(output, mx.array):
            raise NotImplementedError("a recurrent layer with several outputs")
        return output, cache.cache

    def _find_projections(
        self, call: Callable[..., Any], hidden: mx.array, slots: int
    ) -> _Projections:
        """Lays out a prompt and a decode step, which may take different code. Nothing runs."""
        linears = [name for name, child in self._layer.items() if isinstance(child, _LINEAR)]
        calls: dict[str, list[tuple[mx.array, mx.array]]] = {}

        def watch(name: str, x: mx.array) -> mx.array:
            y: mx.array = self._layer[name](x)
            calls.setdefault(name, []).append((x, y))
            return y

        found, state = set(), [None] * slots
        for rows in (2, 1):
            calls.clear()
            own = mx.zeros((1, rows, *hidden.shape[2:]), hidden.dtype)
            output, state = call({name: partial(watch, name) for name in linears}, own, state, 0)
            once = {name: seen[0] for name, seen in calls.items() if len(seen) == 1}
            inputs = tuple(name for name, (x, y) in once.items() if x is own and y is not output)
            last = next((name for name, (_, y) in once.items() if y is output), None)
            found.add(_Projections(inputs, last))
        return found.pop() if len(found) == 1 else _Projections()


def _known(result: mx.array, _input: mx.array) -> mx.array:
    return result
