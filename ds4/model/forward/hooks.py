"""Teaches a loaded mlx-lm model to accept layer views. With stock caches it runs as before."""

import inspect
import sys
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models import base, qwen3_5

from ds4.model.forward import gated_delta
from ds4.model.forward.views import LayerView, Masks, Routed, RoutedQuantized

_FINAL_NORMS = ("norm", "final_layernorm", "final_norm", "norm_f", "ln_f", "embedding_norm")
_stock_attention = base.scaled_dot_product_attention


class Hooks:
    def __init__(self, model: nn.Module) -> None:
        self.rows: mx.array | None = None
        """While set, only these rows reach the output head, which is costly for a long span."""
        for name in {kind.__module__ for part in model.modules() for kind in type(part).__mro__}:
            module = sys.modules.get(name)
            if getattr(module, "scaled_dot_product_attention", None) is _stock_attention:
                vars(module)["scaled_dot_product_attention"] = _attention
        layers = list(model.layers)
        for layer in layers:
            for child in layer.values():
                if isinstance(child, nn.Module) and _takes_cache(child):
                    intercept(child, _mixer)
        norm = _final_norm(model, layers[-1])
        self.picks_rows = norm is not None
        if norm is not None:
            intercept(norm, self._pick)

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


def _mixer(stock: Callable[..., Any], mixer: nn.Module, *args: Any, **kwargs: Any) -> Any:
    view = next((arg for arg in (*args, *kwargs.values()) if type(arg) is LayerView), None)
    if view is None or view.routed:
        return stock(mixer, *args, **kwargs)
    if isinstance(mixer, qwen3_5.GatedDeltaNet):
        return gated_delta.mix(mixer, args[0], view)
    return view.batch.join(
        [
            stock(
                mixer,
                hidden,
                *(_share(arg, index) for arg in args[1:]),
                **{name: _share(arg, index) for name, arg in kwargs.items()},
            )
            for index, hidden in enumerate(view.batch.split(args[0], 1))
        ]
    )


def _share(argument: Any, index: int) -> Any:
    if isinstance(argument, LayerView):
        return argument.caches[index]
    return argument.each[index] if isinstance(argument, Masks) else argument


def _takes_cache(module: Any) -> bool:
    return callable(module) and "cache" in inspect.signature(module.__call__).parameters


def _final_norm(model: nn.Module, last_layer: nn.Module) -> nn.Module | None:
    for trunk in model.modules():
        lists = (child for child in trunk.values() if isinstance(child, list))
        if any(item is last_layer for items in lists for item in items):
            return next((trunk[name] for name in _FINAL_NORMS if name in trunk), None)
    return None


def intercept(module: Any, handler: Callable[..., Any]) -> None:
    # A subclass, unlike a wrapper, keeps the attributes that the model's code reads.
    kind = type(module)

    def call(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        return handler(kind.__call__, self, *args, **kwargs)

    module.__class__ = type(kind.__name__, (kind,), {"__call__": call})
