"""The gated-delta layer of Qwen3.5 and Qwen3-Next, as two projections around one op."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models import qwen3_5, qwen3_next

from ds4.kernels.gated_delta import DeltaWeights
from ds4.kernels.layers import Norm, Offset
from ds4.kernels.ops import Ops
from ds4.model.forward.recurrence import Recurrence
from ds4.model.projections import merge
from ds4.model.state.stack import LayerState

LAYERS = (qwen3_5.GatedDeltaNet, qwen3_next.Qwen3NextGatedDeltaNet)

_PROJECTIONS = tuple(f"in_proj_{name}" for name in ("qkv", "z", "b", "a", "qkvz", "ba"))
_MERGED = "_in_proj"
"""The underscore keeps the merged weights from being counted again among the parameters."""


def merge_input_projections(model: nn.Module) -> None:
    """Gives each gated-delta layer one input projection, unless its own differ in format."""
    for layer in model.modules():
        if isinstance(layer, LAYERS) and (merged := merge(_projections(layer))) is not None:
            layer[_MERGED] = merged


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
        self._columns = _ungrouping(self._weights) if "in_proj_qkvz" in layer else None
        self._output = layer.out_proj
        self._group = getattr(layer, "sharding_group", None)

    def __call__(self, recurrence: Recurrence, cache: Any, arguments: dict[str, Any]) -> mx.array:
        parts = [project(arguments["inputs"]) for project in self._projections]
        projected = mx.concatenate(parts, axis=-1) if len(parts) > 1 else parts[0]
        if self._columns is not None:
            projected = mx.take(projected, self._columns, axis=-1)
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


def _ungrouping(weights: DeltaWeights) -> mx.array:
    """Qwen3-Next orders its features by key head. Taking these columns gives Qwen3.5's order."""
    sharing = weights.heads // weights.key_heads
    values = sharing * weights.value_size
    columns: list[int] = []
    for sizes in ((weights.key_size, weights.key_size, values, values), (sharing, sharing)):
        starts = accumulate(sizes, initial=len(columns))
        for start, size in zip(starts, sizes, strict=False):
            for key_head in range(weights.key_heads):
                first = start + key_head * sum(sizes)
                columns += range(first, first + size)
    return mx.array(columns, mx.uint32)
