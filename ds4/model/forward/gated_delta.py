"""The gated-delta layer of Qwen3.5 and Qwen3-Next, as two projections around one op."""

from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models import qwen3_5, qwen3_next

from ds4.kernels.gated_delta import DeltaWeights
from ds4.kernels.layers import Norm, Offset
from ds4.kernels.ops import Ops
from ds4.model.forward.recurrence import Recurrence
from ds4.model.patching import intercept
from ds4.model.projections import merge
from ds4.model.state.stack import LayerState

_PROJECTIONS = tuple(f"in_proj_{name}" for name in ("qkv", "z", "b", "a", "qkvz", "ba"))
_MERGED = "_in_proj"
"""The underscore keeps the merged weights from being counted again among the parameters."""


def merge_input_projections(model: nn.Module) -> None:
    """Gives each gated-delta layer one input projection, unless its own differ in format."""
    for layer in model.modules():
        if isinstance(layer, qwen3_next.Qwen3NextGatedDeltaNet):
            _reorder(layer)
        if covers(layer) and (merged := merge(_projections(layer))) is not None:
            layer[_MERGED] = merged


def covers(layer: nn.Module) -> bool:
    """Whether it is a gated-delta layer whose projections are in the order that the op takes."""
    return isinstance(layer, qwen3_5.GatedDeltaNet) or getattr(layer, "is_reordered", False)


class GatedDeltaMixer:
    """Stands in for one such layer in a pass. The layer's weights must be final."""

    def __init__(self, layer: Any, ops: Ops) -> None:
        self._ops = ops
        self._weights = DeltaWeights(
            key_heads=layer.num_k_heads,
            key_size=layer.head_k_dim,
            heads=layer.num_v_heads,
            value_size=layer.head_v_dim,
            convolution=layer.conv1d.weight,
            a_log=layer.A_log,
            dt_bias=layer.dt_bias,
            norm=Norm(layer.norm.weight, layer.norm.eps),
        )
        self._projections = [layer[_MERGED]] if _MERGED in layer else _projections(layer)
        self._output = layer.out_proj
        self._group = getattr(layer, "sharding_group", None)

    def __call__(self, recurrence: Recurrence, cache: Any, arguments: dict[str, Any]) -> mx.array:
        parts = [project(arguments["inputs"]) for project in self._projections]
        projected = mx.concatenate(parts, axis=-1) if len(parts) > 1 else parts[0]
        mixed: mx.array = self._output(recurrence.run(cache, self._core, [projected]))
        return mixed if self._group is None else mx.distributed.all_sum(mixed, group=self._group)

    def _core(
        self, inputs: Sequence[mx.array], before: LayerState, _position: Offset
    ) -> tuple[mx.array, LayerState]:
        (projected,) = inputs
        history, state = before
        if history is None:
            history, state = self._weights.empty(len(projected), projected.dtype)
        output, *after = self._ops.gated_delta(self._weights, projected, history, state)
        return output, after


def _projections(layer: nn.Module) -> list[nn.Module]:
    return [layer[name] for name in _PROJECTIONS if name in layer]


def _reorder(layer: Any) -> None:
    """Qwen3-Next groups its projections' outputs by key head. This gives them Qwen3.5's order.

    The layer's own code still works, as it gets the outputs back in the order that it expects.
    """
    linears = _projections(layer)
    if any(type(linear) not in (nn.Linear, nn.QuantizedLinear) for linear in linears):
        return
    sharing = layer.num_v_heads // layer.num_k_heads
    keys, values = layer.head_k_dim, sharing * layer.head_v_dim
    inverses = []
    for linear, sizes in zip(linears, ([keys, keys, values, values], [sharing] * 2), strict=True):
        grouped = mx.arange(len(linear.weight)).reshape(layer.num_k_heads, -1)
        parts = mx.split(grouped, list(accumulate(sizes[:-1])), axis=1)
        order = mx.concatenate([part.flatten() for part in parts])
        for name, array in linear.parameters().items():
            # An array without a row for each output, such as one scale for all, has no order.
            linear[name] = array[order] if array.shape[:1] == order.shape else array
        inverses.append(mx.argsort(order))
        mx.eval(linear.parameters(), inverses)

    def regroup(stock: Callable[..., Any], module: nn.Module, *outputs: mx.array) -> Any:
        pairs = zip(outputs, inverses, strict=True)
        return stock(module, *(mx.take(output, inverse, axis=-1) for output, inverse in pairs))

    intercept(layer, regroup, "fix_query_key_value_ordering")
    layer.is_reordered = True
