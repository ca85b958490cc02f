"""On a CPU, MLX multiplies unquantized experts only in float32."""

import mlx.core as mx
from mlx import nn
from mlx_lm.models.switch_layers import SwitchLinear


class WideSwitchLinear(SwitchLinear):
    def __call__(self, x: mx.array, indices: mx.array, sorted_indices: bool = False) -> mx.array:
        # Narrowed again, or all later layers and their caches would be float32 too.
        output: mx.array = super().__call__(x, indices, sorted_indices)  # type: ignore[no-untyped-call]
        return output.astype(x.dtype)


def widen_experts(model: nn.Module) -> bool:
    """Whether there were any to widen. It is lazy, and doubles their memory."""
    narrow = [
        module
        for module in model.modules()
        if type(module) is SwitchLinear and module.weight.dtype != mx.float32
    ]
    for module in narrow:
        module.weight = module.weight.astype(mx.float32)
        module.__class__ = WideSwitchLinear
    return bool(narrow)
