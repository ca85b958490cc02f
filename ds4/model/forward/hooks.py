"""Makes a loaded mlx-lm model accept layer views. Outside a runner's pass it runs as before."""

import sys
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models import base
from mlx_lm.models.cache import ArraysCache

from ds4.kernels.ops import Ops
from ds4.model.forward import gated_delta
from ds4.model.forward.recurrence import Recurrence
from ds4.model.forward.stock_mixer import StockMixer
from ds4.model.forward.views import LayerView, Masks, Routed, RoutedQuantized
from ds4.model.patching import call_parameters, intercept

_FINAL_NORMS = ("norm", "final_layernorm", "final_norm", "norm_f", "ln_f", "embedding_norm")
_stock_attention = base.scaled_dot_product_attention


class Hooks:
    def __init__(self, model: nn.Module, ops: Ops) -> None:
        self.recurrence: Recurrence | None = None
        """While set, recurrent layers run through it."""
        self.rows: mx.array | None = None
        """While set, only these rows reach the output head, which is costly for a long span."""
        for name in {kind.__module__ for part in model.modules() for kind in type(part).__mro__}:
            module = sys.modules.get(name)
            if getattr(module, "scaled_dot_product_attention", None) is _stock_attention:
                vars(module)["scaled_dot_product_attention"] = _attention
        layers = list(model.layers)
        for layer in layers:
            for child in layer.values():
                if isinstance(child, nn.Module) and "cache" in (names := call_parameters(child)):
                    intercept(child, partial(self._mix, names, _recurrent(child, ops)))
        norm = _final_norm(model, layers[-1])
        self.picks_rows = norm is not None
        if norm is not None:
            intercept(norm, self._pick)

    def _mix(
        self,
        parameters: list[str],
        recurrent: Callable[..., mx.array],
        stock: Callable[..., Any],
        mixer: nn.Module,
        /,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        # The input comes first, even if it was passed by name.
        arguments: dict[str, Any] = {parameters[0]: None}
        arguments.update(zip(parameters, args, strict=False), **kwargs)
        given = arguments.get("cache")
        cache = given.caches[0] if isinstance(given, LayerView) else given
        if self.recurrence is not None and type(cache) is ArraysCache:
            return recurrent(self.recurrence, cache, arguments)
        if not isinstance(given, LayerView) or given.routed:
            return stock(mixer, *args, **kwargs)
        outputs = []
        for index, hidden in enumerate(given.batch.split(arguments.pop(parameters[0]), 1)):
            own = {name: _share(argument, index) for name, argument in arguments.items()}
            outputs.append(stock(mixer, hidden, **own))
        return given.batch.join(outputs)

    def _pick(self, stock: Callable[..., Any], norm: nn.Module, hidden: Any, *rest: Any) -> Any:
        if self.rows is not None:
            hidden = hidden.flatten(0, 1)[self.rows][None]
        return stock(norm, hidden, *rest)


class Taps:
    """Keeps what some of a model's layers give out in a pass."""

    def __init__(self, model: nn.Module, layers: Sequence[int]) -> None:
        self._layers = layers
        self._outputs: dict[int, mx.array] = {}
        for index in set(layers):
            intercept(model.layers[index], partial(self._keep, index))

    def take(self) -> list[mx.array]:
        outputs, self._outputs = self._outputs, {}
        return [outputs[index] for index in self._layers]

    def _keep(self, index: int, stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        output = stock(*args, **kwargs)
        self._outputs[index] = output[0] if isinstance(output, tuple) else output
        return output


def _attention(
    queries: mx.array,
    keys: Any,
    values: Any,
    cache: Any,
    scale: float,
    mask: Any,
    sinks: mx.array | None = None,
) -> mx.array:
    if isinstance(keys, Routed | RoutedQuantized):
        return keys.attend(queries, scale, mask, sinks)
    return _stock_attention(queries, keys, values, cache, scale, mask, sinks)


def _recurrent(mixer: nn.Module, ops: Ops) -> Callable[..., mx.array]:
    """What runs in the mixer's place if it turns out to have a recurrent cache."""
    if gated_delta.covers(mixer):
        return gated_delta.GatedDeltaMixer(mixer, ops)
    return StockMixer(mixer, type(mixer).__call__)


def _share(argument: Any, index: int) -> Any:
    if isinstance(argument, LayerView):
        return argument.caches[index]
    return argument.each[index] if isinstance(argument, Masks) else argument


def _final_norm(model: nn.Module, last_layer: nn.Module) -> nn.Module | None:
    for trunk in model.modules():
        lists = (child for child in trunk.values() if isinstance(child, list))
        if any(item is last_layer for items in lists for item in items):
            return next((trunk[name] for name in _FINAL_NORMS if name in trunk), None)
    return None
