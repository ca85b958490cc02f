"""Whole models on the CPU kernels, against the same models on stock MLX."""

import mlx.core as mx
import numpy as np
import pytest
from mlx_lm.models import llama, qwen2
from mlx_lm.models.cache import make_prompt_cache
from mlx_lm.utils import load_model

from ds4.model.install_kernels import install_kernels
from tests.kernels.backends import each_cpu, needs_avx2, ops_for
from tests.kernels.references import assert_close, exact

pytestmark = needs_avx2

TOKENS = mx.array([[3, 1, 4, 1, 5, 9, 2, 6], [2, 7, 1, 8, 2, 8, 1, 8]])
SMALL = {
    "model_type": "small",
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "intermediate_size": 48,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "rms_norm_eps": 1e-5,
    "vocab_size": 10,
}


def assert_kernels_keep_the_logits(model, ops):
    expected = exact(model(TOKENS))
    install_kernels(model, ops)
    cache = make_prompt_cache(model)
    stepped = [model(TOKENS[:, :7], cache=cache), model(TOKENS[:, 7:], cache=cache)]
    assert_close(model(TOKENS), expected, 1e-4)
    assert_close(mx.concatenate(stepped, axis=1), expected, 1e-4)


@each_cpu
@pytest.mark.parametrize(
    ("architecture", "bits"),
    [
        *[(name, None) for name in ("qwen3", "qwen3_5", "gemma4_text", "gpt_oss", "deepseek_v3")],
        ("qwen3", 4),
    ],
)
def test_architectures(tiny_model, backend, architecture, bits):
    model, _ = load_model(tiny_model(architecture, script=None, bits=bits).path)
    assert_kernels_keep_the_logits(model, ops_for(backend))


@pytest.mark.parametrize(
    ("source", "config"),
    [
        (qwen2, {}),
        (llama, {"attention_bias": True, "mlp_bias": True, "rope_traditional": True}),
        (llama, {"rope_scaling": {"type": "linear", "factor": 4.0}}),
        (llama, {"rope_scaling": {"type": "llama3", "factor": 8.0}}),
        (llama, {"rope_scaling": {"type": "yarn", "factor": 4.0}}),
        (llama, {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 3}),
    ],
)
def test_variants_of_the_fused_block(source, config):
    mx.random.seed(0)
    model = source.Model(source.ModelArgs.from_dict(SMALL | config))
    assert_kernels_keep_the_logits(model, ops_for("avx2"))


def primitives(array, tmp_path):
    with (tmp_path / "graph.dot").open("w+") as graph:
        mx.export_to_dot(graph, array)
        graph.seek(0)
        return [line.split('"')[1] for line in graph if "label" in line]


def test_a_block_is_two_kernels_and_only_the_given_model_changes(tmp_path):
    patched, other = (llama.Model(llama.ModelArgs.from_dict(SMALL)) for _ in range(2))
    mx.eval(TOKENS, other.parameters())
    install_kernels(patched, ops_for("avx2"))
    # Two blocks, the embedding, the last norm and the tied head.
    assert primitives(patched(TOKENS), tmp_path).count("Ds4Kernel") == 2 * 2 + 3
    assert "Ds4Kernel" not in primitives(other(TOKENS), tmp_path)


def test_the_swiglu_of_another_architecture_is_one_kernel(tiny_model, tmp_path):
    model, _ = load_model(tiny_model("qwen3_5", script=None, bits=None).path)
    install_kernels(model, ops_for("avx2"))
    x = mx.array(np.ones((1, 1, 64), np.float32))
    assert primitives(model.layers[0].mlp(x), tmp_path) == ["Ds4Kernel"]
