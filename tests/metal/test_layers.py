"""The fused decode kernels against their reference ops, and in whole models against stock ones."""

import copy

import mlx.core as mx
import mlx.nn as nn
import pytest
from mlx_lm.models import gemma3_text, llama, qwen3_5
from mlx_lm.models.cache import make_prompt_cache
from mlx_lm.models.rope_utils import YarnRoPE

from ds4.kernels.layers import Heads, Norm
from ds4.kernels.ops import Ops
from ds4.model.install_kernels import install_kernels
from tests.metal.backend import FLOATS, assert_close, normal
from tests.support.architectures import tiny_config


@pytest.mark.parametrize(("width", "dtype"), [*((2560, each) for each in FLOATS), (8, mx.float32)])
def test_add_norm(ops, width, dtype):
    x, y, weight = (
        normal(0, (3, 1, width), dtype),
        normal(1, (3, 1, width), dtype),
        normal(2, [width], dtype),
    )
    wide = [each.astype(mx.float32) for each in (x, y, weight)]
    expected = Ops().add_norm(Norm(wide[2], 1e-6))(*wide[:2])
    for pair in zip(ops.add_norm(Norm(weight, 1e-6))(x, y), expected, strict=True):
        assert_close(*pair, dtype)
    assert ops.launches == {"add_norm": 1}


@pytest.mark.parametrize(("width", "dtype"), [(30, mx.float32), (32, mx.float16)])
def test_an_odd_width_or_mixed_types_take_the_reference(ops, width, dtype):
    x, norm = normal(0, (2, 1, width), dtype), Norm(normal(1, [width]), 1e-6)
    assert mx.array_equal(ops.add_norm(norm)(x, x)[1], Ops().add_norm(norm)(x, x)[1])
    assert not ops.launches


def heads_of(dtype, queries, keys, size, rope, normed, gated):
    weights = (normal(seed, [size], mx.bfloat16).astype(dtype) for seed in (1, 2))
    query_norm, key_norm = (Norm(weight, 1e-6) if normed else None for weight in weights)
    return Heads(
        queries=queries,
        keys=keys,
        size=size,
        gated=gated,
        query_norm=query_norm,
        key_norm=key_norm,
        rope=rope,
        rotated=rope.dims,
        interleaved=rope.traditional,
    )


DEFAULT_MODEL = (16, 4, 256, nn.RoPE(64, base=1e7), True, True)


@pytest.mark.parametrize(
    ("dtype", "layout"),
    [
        *((dtype, DEFAULT_MODEL) for dtype in FLOATS),
        (mx.float32, (3, 1, 80, nn.RoPE(48, traditional=True), False, False)),
        (mx.float32, (2, 2, 128, YarnRoPE(128, scaling_factor=4.0), True, False)),
    ],
)
def test_attention_prologue(ops, dtype, layout):
    queries, keys, size, *_, gated = layout
    fused = ops.attention_prologue(heads_of(dtype, *layout))
    reference = Ops().attention_prologue(heads_of(mx.float32, *layout))
    width = (queries * (1 + gated) + 2 * keys) * size
    calls = [(3, 1, mx.array([5, 0, 250_000])), (3, 1, mx.array([6, 1, 7])), (1, 1, 9), (1, 2, 9)]
    for batch, tokens, offset in calls:
        projected = 40 * normal(0, (batch, tokens, width), dtype)
        expected = reference(projected.astype(mx.float32), offset)
        for pair in zip(fused(projected, offset), expected, strict=True):
            assert_close(*pair, dtype)
    assert ops.launches == {"attention_prologue": len(calls)}


def randomised(source, architecture, **config):
    mx.random.seed(0)
    model = source.Model(source.ModelArgs.from_dict(tiny_config(architecture, 50) | config))
    for module in model.modules():
        if isinstance(module, nn.RMSNorm | gemma3_text.RMSNorm):
            module.weight = mx.random.uniform(0.5, 1.5, module.weight.shape)
    model.eval()
    return model


def decode(model):
    cache = make_prompt_cache(model)
    spans = [list(range(35)) * 2, [3, 1], [4], [1]]
    return mx.concatenate([model(mx.array([span]), cache=cache)[0, -1:] for span in spans])


def assert_fusing_keeps_the_logits(model, ops, add_norms, prologues):
    expected = decode(copy.deepcopy(model))
    install_kernels(model, ops)
    assert mx.allclose(decode(model), expected, atol=1e-4)
    assert ops.launches["add_norm"] == 3 * add_norms
    assert ops.launches["attention_prologue"] == 3 * prologues


def test_a_lone_stream_fuses_every_residual_but_the_last(ops):
    assert_fusing_keeps_the_logits(randomised(qwen3_5, "qwen3_5"), ops, 2 * 4 - 1, 2)


def test_gemmas_norms_and_windows(ops):
    assert_fusing_keeps_the_logits(randomised(gemma3_text, "gemma3_text"), ops, 7, 4)


def test_layers_with_different_rotations_do_not_share_angles(ops):
    model = randomised(llama, "llama", attention_bias=True)
    model.layers[1].self_attn.rope = nn.RoPE(32, base=50)
    assert_fusing_keeps_the_logits(model, ops, 3, 2)


@pytest.mark.parametrize(("finer", "prologues"), [("v_proj", 2), ("k_proj", 0), ("q_proj", 0)])
def test_mixed_quantization(ops, finer, prologues):
    def choose(path, _):
        return path.endswith("_proj") and {"group_size": 32, "bits": 8 if finer in path else 4}

    model = randomised(llama, "llama")
    nn.quantize(model, class_predicate=choose)
    assert_fusing_keeps_the_logits(model, ops, 3, prologues)


def test_a_hidden_state_changed_between_layers_is_normed_again(ops):
    model, x = randomised(llama, "llama"), normal(0, (1, 1, 64))

    def run(first, second):
        return second(first(x) + 1)

    expected = run(*copy.deepcopy(model).layers)
    install_kernels(model, ops)
    assert mx.allclose(run(*model.layers), expected, atol=1e-4)
