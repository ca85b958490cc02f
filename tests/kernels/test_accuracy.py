"""SmolLM2 on the CPU kernels, against a float32 run of the same weights."""

from pathlib import Path

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest
from mlx.utils import tree_flatten
from mlx_lm.utils import load_model
from tokenizers import Tokenizer

from ds4.kernels.cpu.machine import instruction_sets
from ds4.model.forward.runner import Runner
from ds4.model.forward.span import Span
from ds4.model.install_kernels import install_kernels
from tests.kernels.backends import needs_avx2, ops_for

pytestmark = needs_avx2


@pytest.fixture(scope="module")
def prose(smollm2):
    text = (Path(__file__).parent / "prose.txt").read_text()
    tokens = Tokenizer.from_file(str(smollm2 / "tokenizer.json")).encode(text).ids
    assert len(tokens) >= 500
    return tokens[:500]


def floats(array):
    return np.asarray(array.astype(mx.float32))


def float32_logits(model, tokens):
    """The forward pass in numpy, because stock MLX would take minutes on this CPU build."""
    arrays, args, count = dict(tree_flatten(model.parameters())), model.args, len(tokens)

    def weight(name):
        if f"{name}.scales" not in arrays:
            return floats(arrays[f"{name}.weight"])
        scales, biases = (floats(arrays[f"{name}.{part}"]) for part in ("scales", "biases"))
        codes = np.asarray(arrays[f"{name}.weight"]).view(np.uint8)
        if model.model.embed_tokens.bits == 4:
            codes = np.stack([codes & 15, codes >> 4], axis=-1)
        groups = codes.reshape(*scales.shape, -1) * scales[..., None] + biases[..., None]
        return groups.reshape(len(scales), -1)

    def norm(x, name):
        return x / np.sqrt((x * x).mean(-1, keepdims=True) + args.rms_norm_eps) * weight(name)

    def heads(x, name):
        grouped = (x @ weight(name).T).reshape(count, args.num_key_value_heads, -1, 64)
        return grouped.transpose(1, 2, 0, 3)

    angles = np.arange(count)[:, None] / args.rope_theta ** (np.arange(32) / 32)
    cos, sin = np.cos(angles, dtype=np.float32), np.sin(angles, dtype=np.float32)
    future = np.triu(np.full((count, count), -np.inf, np.float32), 1)

    def rope(x):
        a, b = np.split(x, 2, axis=-1)
        return np.concatenate([a * cos - b * sin, a * sin + b * cos], axis=-1)

    table = weight("model.embed_tokens")
    x = table[tokens]
    for index in range(args.num_hidden_layers):
        layer = f"model.layers.{index}"
        normed = norm(x, f"{layer}.input_layernorm")
        q, k, v = (heads(normed, f"{layer}.self_attn.{part}_proj") for part in "qkv")
        scores = rope(q / 8) @ rope(k).swapaxes(2, 3) + future
        shares = np.exp(scores - scores.max(-1, keepdims=True))
        attended = (shares @ v / shares.sum(-1, keepdims=True)).transpose(2, 0, 1, 3)
        x = x + attended.reshape(count, -1) @ weight(f"{layer}.self_attn.o_proj").T
        normed = norm(x, f"{layer}.post_attention_layernorm")
        gate, up = (normed @ weight(f"{layer}.mlp.{part}_proj").T for part in ("gate", "up"))
        x = x + (gate * (1 + np.tanh(gate / 2)) / 2 * up) @ weight(f"{layer}.mlp.down_proj").T
    return norm(x, "model.norm") @ table.T


def log_softmax(logits):
    shifted = logits - logits.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


def kernel_runner(model):
    ops = ops_for(instruction_sets()[0].name, threads=2)
    install_kernels(model, ops)
    return Runner(model, ops)


@pytest.mark.parametrize("bits", [16, 8, 4])
def test_mean_kl_against_float32(smollm2, smollm2_4bit, prose, bits):
    model, _ = load_model(smollm2_4bit if bits == 4 else smollm2)
    if bits == 8:
        nn.quantize(model, group_size=64, bits=8)
    expected = log_softmax(float32_logits(model, prose))
    runner = kernel_runner(model)
    logits = runner.forward([Span(runner.new_cache(), prose, len(prose))]).logits
    divergence = (np.exp(expected) * (expected - log_softmax(floats(logits)))).sum(-1)
    assert divergence.mean() < 0.01


def test_logits_are_the_same_in_prefill_decode_and_batches(smollm2_4bit, prose):
    runner = kernel_runner(load_model(smollm2_4bit)[0])
    whole = runner.forward([Span(runner.new_cache(), prose[:140], 20)]).logits
    cache = runner.new_cache()
    runner.forward([Span(cache, prose[:120], 0)])
    alone = [runner.forward([Span(cache, [token], 1)]).logits for token in prose[120:130]]
    neighbour = Span(runner.new_cache(), prose[300:307], 0)
    batched = runner.forward([neighbour, Span(cache, prose[130:140], 10)]).logits
    assert mx.array_equal(mx.concatenate([*alone, batched]), whole)
