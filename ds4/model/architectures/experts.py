"""What mixtures of experts need at load: stacked weights, and float32 on a CPU."""

import re
from collections import defaultdict
from typing import Any

import mlx.core as mx
from mlx import nn
from mlx_lm.models.switch_layers import SwitchLinear

from ds4.model.patching import intercept

Weights = dict[str, mx.array]

_ONE_EXPERT = re.compile(r"(.+)\.experts\.(\d+)\.(.+)")


def stack_experts(weights: Weights, count: int | None = None) -> Weights:
    """Joins the arrays that are stored for each expert into the one that mlx-lm's layers have."""
    stacked: Weights = {}
    separate: defaultdict[str, dict[int, mx.array]] = defaultdict(dict)
    for name, array in weights.items():
        if expert := _ONE_EXPERT.fullmatch(name):
            separate[f"{expert[1]}.switch_mlp.{expert[3]}"][int(expert[2])] = array
        else:
            stacked[name] = array
    for name, arrays in separate.items():
        expected = count or max(arrays) + 1
        if set(arrays) != set(range(expected)):
            raise ValueError(f"Received {len(arrays)} experts for {name}, and expected {expected}")
        stacked[name] = mx.stack([arrays[index] for index in range(expected)])
    return stacked


def widen_experts(model: nn.Module) -> bool:
    """On a CPU, MLX multiplies unquantized experts only in float32. True if any were converted."""
    narrow = [
        module
        for module in model.modules()
        if type(module) is SwitchLinear
        and module.weight.dtype != mx.float32
        and mx.default_device() == mx.cpu
    ]
    for module in narrow:
        module.weight = module.weight.astype(mx.float32)
        intercept(module, _keep_input_type)
    return bool(narrow)


def _keep_input_type(stock: Any, module: Any, x: mx.array, *args: Any, **kwargs: Any) -> Any:
    """A float32 output would make all later layers and their caches float32 too."""
    return stock(module, x, *args, **kwargs).astype(x.dtype)
