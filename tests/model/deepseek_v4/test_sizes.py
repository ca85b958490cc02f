"""What V4 holds in memory. MLX is lazy, so the full-size model can be built and measured."""

from pathlib import Path

import mlx.core as mx
import pytest
from mlx.utils import tree_flatten
from mlx_lm.utils import get_total_parameters

from ds4.kernels.ops import Ops
from ds4.model.architectures.deepseek_v4 import mixing
from ds4.model.architectures.deepseek_v4.config import ModelArgs
from ds4.model.architectures.deepseek_v4.model import Model
from ds4.model.forward.runner import Runner
from ds4.model.forward.span import Span
from ds4.model.state.cache import SequenceCache
from tests.support.deepseek_v4 import FLASH
from tests.support.reference import load_model

MB = 1 << 20
DOCS = Path(__file__).parents[3] / "docs" / "deepseek-v4.md"


@pytest.fixture(scope="module")
def flash():
    before = mx.get_active_memory()
    model = Model(ModelArgs.from_dict(FLASH))
    model.load_weights(list(model.sanitize(in_bfloat16(model)).items()))
    assert mx.get_active_memory() - before < MB
    return model


def in_bfloat16(model):
    return {name: array.astype(mx.bfloat16) for name, array in tree_flatten(model.parameters())}


def test_flash_has_its_published_parameter_count(flash):
    assert round(get_total_parameters(flash) / 1e9) == 284


def test_the_docs_give_flashs_cache_sizes(flash):
    cache = SequenceCache(flash.make_cache, Ops())
    flash(mx.array([[0]]), cache.layers)
    footprint, docs = cache.footprint(), DOCS.read_text()
    for tokens in (100_000, 1_000_000):
        assert f"| {tokens:,} tokens | {footprint.cache_bytes(tokens) / MB:,.0f} MB |" in docs
        assert f"| Each mark | {footprint.mark_bytes(tokens) / MB:.0f} MB |" in docs


def test_the_footprint_is_exact_as_compressed_rows_grow_and_marks_hold_none(tiny_model):
    runner = Runner(load_model(tiny_model("deepseek_v4", script=None).path)[0], Ops())
    cache, sizes = runner.new_cache(), set()
    for count in (30, 991, 1, 40):
        # Never evaluated: sizes are known from the graph.
        runner.forward([Span(cache, [7] * count)])
        runner.forward([Span(cache, [7])])
        assert cache.nbytes == runner.footprint.cache_bytes(cache.length)
        assert cache.mark().nbytes == runner.footprint.mark_bytes(32)
        sizes.add(cache.nbytes)
    assert len(sizes) == 2


@pytest.mark.parametrize("sparse", [False, True])
def test_the_working_memory_of_attention_does_not_follow_the_context(sparse, monkeypatch):
    most, tokens, heads = 1 << 15, 256, 4
    monkeypatch.setattr(mixing, "_MOST_SCORES", most)

    def peak(count):
        queries, rows = mx.ones((tokens, heads, 8)), mx.ones((count + tokens, 8))
        weights, recent = mx.ones((tokens, 1, heads)), mx.ones((tokens + 7, 8))
        compressed = mixing.Compressed(
            rows, 4, mixing.Search(queries, weights, rows, 8) if sparse else None
        )
        mx.eval(queries, rows, weights, recent)
        mx.synchronize()
        mx.reset_peak_memory()
        before = mx.get_active_memory()
        mx.eval(mixing.attend(queries, 4 * count, recent, 8, compressed, mx.zeros(heads)))
        return mx.get_peak_memory() - before

    every_score = tokens * heads * 4000 * 4
    assert peak(4000) < every_score / 3
