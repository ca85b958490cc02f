"""Whatever the packing, marks and rewinds, logits equal those of stock mlx-lm with no cache."""

import mlx.core as mx
import numpy as np
import pytest

from ds4.kernels.ops import Ops
from ds4.model.forward.probe import Packing
from ds4.model.forward.runner import Runner
from ds4.model.forward.span import Span
from ds4.model.state.quantized import quantize_caches
from tests.support.architectures import ARCHITECTURES, CACHE_KINDS
from tests.support.graphs import piles_up
from tests.support.reference import cold_distributions, load_model

TEXTS = [[(11 * seed + 3 * i * i + i) % 200 for i in range(120)] for seed in range(3)]
JUNK = [201, 202, 203]


class Bench:
    def __init__(self, folder, runner=None):
        self.runner = runner or Runner(load_model(folder)[0], Ops())
        self.cold = [cold_distributions(folder, text) for text in TEXTS]

    def advance(self, caches, counts, stops=()):
        """Gives each cache the next tokens of its text, and checks the last row of each."""
        spans = [
            Span(cache, text[cache.length : cache.length + count], 1, stops)
            for cache, text, count in zip(caches, TEXTS, counts, strict=False)
        ]
        step = self.runner.forward(spans)
        for row, cache, cold in zip(step.logits, caches, self.cold, strict=False):
            self.check(row, cold[cache.length - 1])
        return step

    @staticmethod
    def check(logits, expected):
        np.testing.assert_allclose(np.array(logits - mx.logsumexp(logits)), expected, atol=5e-4)


@pytest.fixture(scope="module", params=ARCHITECTURES)
def bench(request, tiny_model):
    return Bench(tiny_model(request.param, script=None).path)


def test_unequal_spans_in_one_pass(bench):
    caches = [bench.runner.new_cache() for _ in TEXTS]
    for counts in [(21, 3, 70), (1, 1, 1), (1, 19, 4), (1, 1, 1), (2, 1, 1)]:
        bench.advance(caches, counts)


def test_lone_sequence_in_chunks_then_single_tokens(bench):
    cache = bench.runner.new_cache()
    for count in (7, 70, 1, 1, 5, *[1] * 18):
        bench.advance([cache], [count])


@pytest.mark.parametrize("sequences", [1, 3])
def test_rewind_to_a_stop_inside_a_span_forgets_the_rest(bench, sequences):
    caches = [bench.runner.new_cache() for _ in range(sequences)]
    bench.advance(caches, (25, 5, 14))
    for kept in (2, 1, 3):
        spans = [
            Span(cache, text[cache.length : cache.length + kept] + JUNK, 0, [kept, kept + 1])
            for cache, text in zip(caches, TEXTS, strict=False)
        ]
        for cache, marks in zip(caches, bench.runner.forward(spans).marks, strict=True):
            cache.rewind(marks[0])
        bench.advance(caches, (1, 1, 1))


def test_a_mark_outlives_later_writes_and_serves_several_forks(bench):
    cache = bench.runner.new_cache()
    marks = bench.advance([cache], [40], stops=[9, 33, 40]).marks[0]
    for _ in range(20):
        bench.advance([cache], [1])
    marks.append(cache.mark())
    bench.advance([cache], [1])
    for mark in marks * 2:
        fork = cache.fork(mark)
        assert fork.length == mark.position
        for count in (1, 1, 6, 1):
            bench.advance([fork], [count])
    bench.advance([cache], [1])


def test_several_rows_of_logits_and_lazy_tokens(bench):
    first, second = bench.runner.new_cache(), bench.runner.new_cache()
    lazy = mx.array(TEXTS[1][:1], mx.uint32) + 0
    step = bench.runner.forward([Span(first, TEXTS[0][:10], 3), Span(second, lazy)])
    for row, expected in zip(step.logits, [*bench.cold[0][7:10], bench.cold[1][0]], strict=True):
        bench.check(row, expected)


def test_footprint_predicts_the_bytes_held(bench):
    cache = bench.runner.new_cache()
    bench.advance([cache], [50])
    bench.advance([cache], [1])
    assert cache.nbytes == bench.runner.footprint.cache_bytes(51)
    assert cache.mark().nbytes == bench.runner.footprint.mark_bytes(51)


@pytest.mark.parametrize(
    ("architecture", "packing"),
    [
        *((name, Packing.ROUTED) for name in (*CACHE_KINDS.values(), "gemma4_text", "gpt_oss")),
        ("deepseek_v3", Packing.SPLIT),
    ],
)
def test_real_architectures_are_packed(tiny_model, architecture, packing):
    module, _ = load_model(tiny_model(architecture, script=None).path)
    assert Runner(module, Ops()).packing is packing


def smear(module):
    stock = type(module.model.embed_tokens)

    class Smearing(stock):
        def __call__(self, tokens):
            rows = super().__call__(tokens)
            return rows + mx.cumsum(rows, axis=1, inclusive=False)

    module.model.embed_tokens.__class__ = Smearing


def test_a_model_that_mixes_tokens_outside_its_mixer_is_not_packed(tiny_model, caplog):
    module, _ = load_model(tiny_model(script=None).path)
    smear(module)
    runner = Runner(module, Ops())
    assert runner.packing is Packing.NONE
    assert runner.packing_error > 0.1
    assert f"off by {runner.packing_error:.3g}" in caplog.text
    step = runner.forward([Span(runner.new_cache(), text[:9]) for text in TEXTS])
    for row, text in zip(step.logits, TEXTS, strict=True):
        assert mx.allclose(row, module(mx.array([text[:9]]))[0, -1], atol=1e-4)


def test_a_quantized_cache_does_not_hide_such_mixing(tiny_model):
    module, _ = load_model(tiny_model(script=None, config={"head_dim": 64}).path)
    quantize_caches(module, 4, "tiny")
    assert Runner(module, Ops()).packing is Packing.ROUTED
    smear(module)
    assert Runner(module, Ops()).packing is Packing.NONE


def test_a_shift_of_all_logits_is_no_reason_not_to_pack(tiny_model, monkeypatch):
    module, _ = load_model(tiny_model(script=None).path)
    stock = type(module).__call__

    def shifted_when_packed(self, tokens, cache):
        logits = stock(self, tokens, cache=cache)
        return logits + logits.std() * (len(tokens) > 1)

    monkeypatch.setattr(type(module), "__call__", shifted_when_packed)
    assert Runner(module, Ops()).packing is Packing.ROUTED


@pytest.mark.parametrize("architecture", CACHE_KINDS.values())
def test_a_lone_decode_step_hands_the_model_its_stock_caches(tiny_model, architecture, monkeypatch):
    module, _ = load_model(tiny_model(architecture, script=None).path)
    runner = Runner(module, Ops())
    cache, seen = runner.new_cache(), []
    stock = type(module).__call__

    def spy(self, tokens, cache):
        seen.append(cache)
        return stock(self, tokens, cache=cache)

    monkeypatch.setattr(type(module), "__call__", spy)
    runner.forward([Span(cache, [5])])
    assert [layers is cache.layers for layers in seen] == [True]


@pytest.mark.parametrize("architecture", ["gemma3_text", "gpt_oss"])
def test_a_batch_decodes_while_its_rings_fill_and_wrap(tiny_model, architecture):
    bench = Bench(tiny_model(architecture, script=None).path)
    caches = [bench.runner.new_cache() for _ in TEXTS]
    bench.advance(caches, (2, 13, 30))
    for step in range(24):
        bench.advance(caches, (1, 1, 3 if step == 12 else 1))
        if step == 18:
            caches = [cache.fork(cache.mark()) for cache in caches]


@pytest.mark.parametrize("streams", [1, 2])
def test_evaluating_the_logits_of_decode_steps_is_enough(bench, streams):
    assert not piles_up(bench.runner, streams)
