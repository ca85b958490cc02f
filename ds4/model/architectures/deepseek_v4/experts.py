"""The feed-forward half of a layer: a few routed experts and a shared one."""

from functools import partial

import mlx.core as mx
from mlx.nn.layers.base import Module
from mlx.nn.layers.distributed import shard_inplace
from mlx.nn.layers.linear import Linear
from mlx_lm.models.switch_layers import SwitchGLU

from ds4.model.architectures.deepseek_v4.config import ModelArgs
from ds4.model.architectures.deepseek_v4.fusion import fused


class Router(Module):
    def __init__(self, args: ModelArgs, hashed: bool) -> None:
        super().__init__()
        self.args = args
        self.weight = mx.zeros((args.n_routed_experts, args.hidden_size))
        if hashed:
            self.tid2eid = mx.zeros((args.vocab_size, args.num_experts_per_tok), mx.int32)
        else:
            self.e_score_correction_bias = mx.zeros((args.n_routed_experts,))

    def __call__(self, x: mx.array, tokens: mx.array) -> tuple[mx.array, mx.array]:
        """Each token's experts, and their weights."""
        scores = mx.sqrt(mx.logaddexp(x.astype(mx.float32) @ self.weight.T, 0))
        if "tid2eid" in self:
            chosen = self.tid2eid[tokens]
        else:
            count = self.args.num_experts_per_tok
            chosen = mx.argpartition(scores + self.e_score_correction_bias, -count)[..., -count:]
        weights = mx.take_along_axis(scores, chosen, axis=-1)
        total = weights.sum(axis=-1, keepdims=True) + 1e-20
        return chosen, weights * (self.args.routed_scaling_factor / total)


class SharedExpert(Module):
    def __init__(self, args: ModelArgs) -> None:
        super().__init__()
        self.limit = args.swiglu_limit
        self.gate_proj = Linear(args.hidden_size, args.moe_intermediate_size, bias=False)
        self.up_proj = Linear(args.hidden_size, args.moe_intermediate_size, bias=False)
        self.down_proj = Linear(args.moe_intermediate_size, args.hidden_size, bias=False)

    def __call__(self, x: mx.array) -> mx.array:
        return self.down_proj(_clamped_swiglu(self.up_proj(x), self.gate_proj(x), self.limit))


class Experts(Module):
    def __init__(self, args: ModelArgs, hashed: bool) -> None:
        super().__init__()
        self.gate = Router(args, hashed)
        self.switch_mlp = SwitchGLU(
            args.hidden_size,
            args.moe_intermediate_size,
            args.n_routed_experts,
            activation=partial(_clamped_swiglu, limit=args.swiglu_limit),
        )
        self.shared_experts = SharedExpert(args)

    def __call__(self, x: mx.array, tokens: mx.array) -> mx.array:
        chosen, weights = self.gate(x, tokens)
        routed = weights[..., None, :].astype(x.dtype) @ self.switch_mlp(x, chosen)
        output: mx.array = routed.squeeze(-2) + self.shared_experts(x)
        return output

    def shard(self, group: mx.distributed.Group) -> None:
        """Keep a slice of every expert. The ranks' outputs then add up to the whole."""
        for expert in (self.switch_mlp, self.shared_experts):
            shard_inplace(expert.gate_proj, "all-to-sharded", group=group)
            shard_inplace(expert.up_proj, "all-to-sharded", group=group)
            shard_inplace(expert.down_proj, "sharded-to-all", group=group)


@fused
def _clamped_swiglu(up: mx.array, gate: mx.array, limit: float) -> mx.array:
    if limit > 0:
        up, gate = mx.clip(up, -limit, limit), mx.minimum(gate, limit)
    return gate * mx.sigmoid(gate) * up
