"""Merged projections give the stock outputs, from fewer products and no more memory."""

import io
import re

import mlx.core as mx
import mlx.nn as nn
import pytest
from mlx.nn.layers.distributed import shard_linear
from mlx_lm.models import llama
from mlx_lm.models.switch_layers import SwitchGLU

from ds4.model.projections import merge, merge_siblings

PRODUCTS = {"Matmul", "AddMM", "QuantizedMatmul", "GatherMM", "GatherQMM"}


class Heads(nn.Module):
    def __init__(self, *formats):
        super().__init__()
        for name, size, each in zip("qkv", (64, 32, 32), formats, strict=True):
            linear = nn.Linear(64, size, bias=each.get("bias", False))
            if "bits" in each:
                options = {key: value for key, value in each.items() if key != "bias"}
                linear = linear.to_quantized(**options)
            self[f"{name}_proj"] = linear

    def __call__(self, x):
        return [self.q_proj(x), self.k_proj(x), self.v_proj(x)]


def rows(count, seed=0):
    return mx.random.normal((count, 1, 64), key=mx.random.key(seed))


def products(outputs):
    graph = io.StringIO()
    mx.export_to_dot(graph, outputs)
    return sum(kind in PRODUCTS for kind in re.findall(r'label ="(\w+)"', graph.getvalue()))


def assert_merges(module, expected_products, *arguments):
    expected = module(*arguments)
    mx.eval(expected)
    merge_siblings(module)
    for _ in range(2):
        actual = module(*arguments)
        count = products(actual)
        for got, wanted in zip(actual, expected, strict=True):
            assert mx.allclose(got, wanted, atol=1e-5)
    assert count == expected_products


FOUR, EIGHT = {"bits": 4, "group_size": 32}, {"bits": 8, "group_size": 32}
MXFP4 = FOUR | {"mode": "mxfp4"}


@pytest.mark.parametrize(
    ("formats", "count"),
    [
        ([{}] * 3, 1),
        ([{"bias": True}] * 3, 1),
        ([FOUR | {"bias": True}] * 3, 1),
        ([MXFP4] * 3, 1),
        ([FOUR, FOUR, EIGHT], 2),
        ([FOUR, {}, FOUR], 2),
        ([{"bias": True}, {}, {"bias": True}], 2),
        ([FOUR, FOUR | {"group_size": 64}, MXFP4], 3),
    ],
)
def test_layers_of_one_format_share_a_product(formats, count):
    assert_merges(Heads(*formats), count, rows(3))


@pytest.mark.parametrize("each", [{"bias": True}, FOUR])
def test_sharded_layers_share_a_product(each):
    heads = Heads(each, each, each)
    for name in list(heads):
        heads[name] = shard_linear(heads[name], "all-to-sharded")
    assert_merges(heads, 1, rows(3))


@pytest.mark.parametrize("count", [3, 70])
@pytest.mark.parametrize("bits", [None, 4])
def test_experts_share_a_product_at_any_length(count, bits):
    experts = SwitchGLU(64, 32, 4, bias=True)
    if bits:
        nn.quantize(experts, 32, bits)
    chosen = mx.random.randint(0, 4, (count, 1, 2), key=mx.random.key(1))
    expected = experts(rows(count), chosen)
    mx.eval(expected)
    merge_siblings(experts)
    actual = experts(rows(count), chosen)
    assert products(actual) == 2
    assert mx.allclose(actual, expected, atol=1e-5)


def test_a_long_input_keeps_its_separate_products():
    assert_merges(Heads({}, {}, {}), 3, rows(65))


def test_each_layer_answers_for_its_own_input():
    heads = Heads({}, {}, {})
    first, second = rows(2), rows(2, seed=1)
    expected = heads.k_proj(second)
    merge_siblings(heads)
    heads(first)
    heads.q_proj(first)
    assert mx.allclose(heads.k_proj(second), expected, atol=1e-5)


def test_weights_that_the_model_never_uses_are_not_read():
    heads = Heads({}, {}, {})
    (siblings,) = merge_siblings(heads)
    siblings.merged = None
    for seed in range(3):
        assert products(heads.q_proj(rows(1, seed))) == 1


def test_merging_ends_if_the_model_sometimes_calls_only_some():
    heads = Heads({}, {}, {})
    merge_siblings(heads)
    assert [products(heads(rows(1))) for _ in range(2)] == [3, 1]
    heads.k_proj(rows(1))
    assert [products(heads(rows(1))) for _ in range(2)] == [3, 3]


def test_layers_of_different_formats_are_left_as_they_are():
    heads = Heads(FOUR, EIGHT, {})
    weight = heads.q_proj.weight
    assert merge([heads.q_proj, heads.k_proj]) is None
    assert heads.q_proj.weight is weight


def test_no_weight_is_held_twice():
    config = llama.ModelArgs("llama", 256, 8, 512, 4, 1e-5, 10)
    model = llama.Model(config)
    mx.eval(model.parameters())
    group_bytes = 2 * model.layers[0].mlp.up_proj.weight.nbytes
    mx.clear_cache()
    before = mx.get_active_memory()
    mx.reset_peak_memory()
    assert sum(len(merge_siblings(module)) for module in model.modules()) == 16
    assert mx.get_active_memory() + mx.get_cache_memory() <= before + 1024
    assert mx.get_peak_memory() <= before + group_bytes + 1024
