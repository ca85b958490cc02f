"""A module is fused for what it computes, however its code is written."""

import mlx.core as mx
import mlx.nn as nn
import pytest
from mlx_lm.models import gemma3_text, llama
from mlx_lm.models.base import scaled_dot_product_attention

from ds4.model import recognition

ARGS = llama.ModelArgs("llama", 32, 1, 48, 2, 1e-5, 10)


@pytest.mark.parametrize(
    ("formula", "recognised"),
    [
        (lambda gate, up: up * gate / (1 + mx.exp(-gate)), True),
        (lambda gate, up: nn.relu(gate) * up, False),
        (lambda gate, up: nn.silu(up) * gate, False),
        (lambda gate, up: nn.silu(gate) * mx.clip(up, -1000, 1000), False),
        (lambda gate, up: nn.silu(gate) * up * 1.001, False),
    ],
)
def test_mlps(formula, recognised):
    class Mlp(llama.MLP):
        def __call__(self, hidden):
            return self.down_proj(formula(self.gate_proj(hidden), self.up_proj(hidden)))

    assert (recognition.gated_mlp(Mlp(ARGS)) is not None) == recognised


@pytest.mark.parametrize("change", [None, "scaled", "parallel", "swapped", "unmasked", "widened"])
def test_layers(change):
    class Layer(llama.TransformerBlock):
        def __call__(self, x, mask=None, cache=None):
            first, second = self.input_layernorm, self.post_attention_layernorm
            if change == "swapped":
                first, second = second, first
            mixed = self.self_attn(
                first(x), cache=cache, mask=None if change == "unmasked" else mask
            )
            hidden = mixed * (0.9 if change == "scaled" else 1) + x
            if change == "widened":
                hidden = hidden.astype(mx.float32)
            return self.mlp(second(x if change == "parallel" else hidden)) + hidden

    layer = Layer(ARGS)
    layer.set_dtype(mx.float16)
    assert (recognition.residual_layer(layer) is None) == bool(change)


@pytest.mark.parametrize(
    "change", [None, "clipped", "unrotated", "late scaling", "own window", "own mask", "sinks"]
)
def test_attention(change):
    class Attention(llama.Attention):
        def __call__(self, x, mask=None, cache=None):
            q, k, v = (
                mx.unflatten(project(x), -1, (-1, 16)).swapaxes(1, 2)
                for project in (self.q_proj, self.k_proj, self.v_proj)
            )
            if change == "clipped":
                v = mx.clip(v, -1000, 1000)
            if change == "late scaling" and cache.offset > 10**6:
                q = q * 2
            if change != "unrotated":
                q, k = self.rope(q, cache.offset), self.rope(k, offset=cache.offset)
            k, v = cache.update_and_fetch(k, v)
            if change == "own window":
                k, v = k[:, :, -4096:], v[:, :, -4096:]
            more = {"sinks": mx.zeros(2)} if change == "sinks" else {}
            mask = "causal" if change == "own mask" else mask
            out = scaled_dot_product_attention(q, k, v, cache=cache, scale=0.3, mask=mask, **more)
            return self.o_proj(out.swapaxes(1, 2).flatten(2))

    found = recognition.attention(Attention(ARGS))
    if change:
        assert found is None
    else:
        assert (found.scale, found.head_size, found.gated) == (0.3, 16, False)


@pytest.mark.parametrize(("dtype", "recognised"), [(mx.bfloat16, True), (mx.float16, False)])
def test_gemma_clips_its_residuals_only_in_float16(dtype, recognised):
    layer = gemma3_text.TransformerBlock(gemma3_text.ModelArgs("gemma3_text", 32, 1, 32), 0)
    layer.set_dtype(dtype)
    assert (recognition.residual_layer(layer) is not None) == recognised


def test_a_module_with_another_child_is_left_alone():
    mlp = llama.MLP(ARGS)
    assert recognition.gated_mlp(mlp)
    mlp.dropout = nn.Dropout()
    assert recognition.gated_mlp(mlp) is None


@pytest.mark.parametrize(
    ("formula", "shift"),
    [
        (lambda x, weight, eps: mx.fast.rms_norm(x, weight, eps), 0),
        (lambda x, weight, eps: mx.fast.rms_norm(x, 1 + weight, eps), 1),
        (lambda x, weight, eps: mx.fast.rms_norm(x, weight, eps / 10), None),
        (lambda x, weight, eps: mx.fast.layer_norm(x, weight, None, eps), None),
    ],
)
def test_norms(formula, shift):
    class OwnNorm(nn.RMSNorm):
        def __call__(self, x):
            return formula(x, self.weight, self.eps)

    module = OwnNorm(16, 1e-6)
    module.weight = mx.arange(16).astype(mx.bfloat16) / 8
    found = recognition.rms_norm(module)
    assert found is None if shift is None else mx.array_equal(found.weight, module.weight + shift)


def test_a_module_that_talks_to_other_ranks_is_not_probed():
    mlp = llama.MLP(ARGS)
    mlp.sharding_group = mx.distributed.init()
    assert recognition.gated_mlp(mlp) is None
