"""The feed-forward layer of encoders. `install_kernels` runs it as one op."""

import mlx.core as mx
from mlx import nn

USES_TANH = {"gelu": False, "gelu_new": True, "gelu_pytorch_tanh": True}


class GeluFeedForward(nn.Module):
    def __init__(self, width: int, hidden: int, *, tanh: bool, gated: bool = False) -> None:
        """`tanh` picks GELU's approximation. A gated layer has no biases."""
        super().__init__()
        self.tanh = tanh
        self.up_proj = nn.Linear(width, hidden, bias=not gated)
        self.down_proj = nn.Linear(hidden, width, bias=not gated)
        if gated:
            self.gate_proj = nn.Linear(width, hidden, bias=False)

    def __call__(self, x: mx.array) -> mx.array:
        gelu = nn.gelu_approx if self.tanh else nn.gelu
        if "gate_proj" in self:
            return self.down_proj(gelu(self.gate_proj(x)) * self.up_proj(x))
        return self.down_proj(gelu(self.up_proj(x)))
