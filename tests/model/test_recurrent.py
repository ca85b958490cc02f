"""Recurrent state in batches: results equal mlx-lm's, and work does not grow with streams."""

import gc
import re
from functools import cache

import mlx.core as mx
import numpy as np
import pytest
from mlx_lm.models.cache import make_prompt_cache

from ds4.cache.budget import Budget
from ds4.kernels.ops import Ops
from ds4.model.forward import probe
from ds4.model.forward.probe import Packing
from ds4.model.forward.runner import Runner
from ds4.model.forward.span import Span
from ds4.model.install_kernels import install_kernels
from ds4.model.memory import Allowance
from ds4.model.patching import intercept
from ds4.model.state.cache import Footprint
from tests.model import hybrids
from tests.support.graphs import lazy_ops

TEXTS = [[(11 * seed + 3 * i * i + i) % 200 for i in range(90)] for seed in range(4)]
JUNK = [201, 202, 203]
# The others have latent attention, or small projections between the steps of their recurrence.
CONSTANT_READS = [
    *("qwen3_5", "qwen3_5_moe", "qwen3_next", "lfm2", "lfm2_moe"),
    *("mamba2", "nemotron_h", "granitemoehybrid", "falcon_h1", "olmo_hybrid"),
]


def prepare(architecture, ops=None, **overrides):
    module, ops = hybrids.build(architecture, **overrides), ops or Ops()
    install_kernels(module, ops)
    return Runner(module, ops)


runner_for = cache(prepare)


class Streams:
    """Sequences whose every row of logits is compared with one pass of the stock model."""

    def __init__(self, architecture, lengths):
        self.runner, stock = runner_for(architecture), hybrids.build(architecture)
        self.caches = [self.runner.new_cache() for _ in lengths]
        self.expected = [
            np.array(stock(mx.array([text[:length]]), cache=make_prompt_cache(stock))[0])
            for text, length in zip(TEXTS, lengths, strict=False)
        ]

    def step(self, counts, drafts=(), stops=()):
        """Runs `counts[stream]` tokens of each stream. Those in `drafts` add junk and drop it."""
        spans = []
        for stream, count in counts.items():
            cache = self.caches[stream]
            tokens = TEXTS[stream][cache.length :][:count] + JUNK * (stream in drafts)
            own = range(1, len(tokens)) if stream in drafts else stops
            spans.append(Span(cache, tokens, len(tokens), own))
        step = self.runner.forward(spans)
        logits = np.array(step.logits)
        for span, marks, (stream, count) in zip(spans, step.marks, counts.items(), strict=True):
            if stream in drafts:
                span.cache.rewind(marks[count - 1])
            end = span.cache.length
            expected = self.expected[stream][end - count : end]
            np.testing.assert_allclose(logits[:count], expected, atol=2e-3 * expected.std())
            logits = logits[len(span) :]
        return step

    def decode(self, *streams):
        return self.step(dict.fromkeys(streams, 1))


@pytest.mark.parametrize("architecture", [*hybrids.STACKED, *hybrids.UNSTACKED])
def test_sequences_join_leave_reorder_draft_and_fork(architecture):
    streams = Streams(architecture, (16, 16, 16, 8))
    assert streams.runner.captures == (architecture in hybrids.STACKED)
    streams.step({0: 3, 1: 1, 2: 5})
    streams.decode(0, 1, 2)
    streams.decode(2, 0, 1)
    streams.step({0: 1, 3: 1, 1: 1, 2: 1})
    streams.step({0: 1, 1: 2, 2: 1, 3: 1}, drafts=[1])
    mark = streams.decode(0, 1, 2, 3) and streams.caches[2].mark()
    streams.decode(0, 2)
    streams.caches[2] = streams.caches[2].fork(mark)
    streams.decode(3)
    streams.step({0: 1, 1: 1, 2: 3, 3: 1}, drafts=[0, 2])
    streams.decode(0, 1, 2, 3)


@pytest.mark.parametrize("architecture", ["qwen3_next", "lfm2", "bailing_moe_linear"])
def test_a_long_span_gives_its_marks_in_one_pass(architecture):
    streams = Streams(architecture, [70])
    step = streams.step({0: 68}, stops=[1, 30, 68])
    assert lazy_ops(*(mark.arrays() for mark in step.marks[0]))["QuantizedMatmul"] == 0
    cache = streams.caches[0]
    for mark in step.marks[0]:
        streams.caches[0] = cache.fork(mark)
        streams.step({0: 2})


def decoding(runner, count):
    caches = [runner.new_cache() for _ in range(count)]
    for _ in range(3):
        mx.eval(runner.forward([Span(cache, [7]) for cache in caches]).state)
    return caches


@pytest.mark.parametrize("architecture", CONSTANT_READS)
def test_weights_are_read_once_whatever_the_step_holds(architecture):
    runner = runner_for(architecture)

    def reads(*lengths):
        pairs = zip(decoding(runner, len(lengths)), lengths, strict=True)
        step = runner.forward([Span(cache, [5] * n, n, range(1, n)) for cache, n in pairs])
        return lazy_ops(step.logits)["QuantizedMatmul"]

    assert reads(1) == reads(1, 1, 1, 1) == reads(1, 3, 1, 2, 5) > 0


@pytest.mark.parametrize(
    ("architecture", "overrides"), [("qwen3_5", {"full_attention_interval": 3}), ("mamba2", {})]
)
def test_recurrent_layers_add_no_op_for_a_stream(architecture, overrides):
    def added(layers):
        runner, counts = prepare(architecture, num_hidden_layers=layers, **overrides), []
        for streams in (2, 6):
            step = runner.forward([Span(cache, [5]) for cache in decoding(runner, streams)])
            counts.append(lazy_ops(step.logits, step.state).total())
        return counts[1] - counts[0]

    # The two layers more are recurrent.
    assert added(3) == added(5)


def baseline_bytes():
    """Frees the garbage of earlier tests first, or it could be freed during the measurement."""
    gc.collect()
    return held_bytes()


def held_bytes():
    mx.synchronize()
    return mx.get_active_memory()


@pytest.mark.parametrize("leaving", ["compact", "mark", "fork", "left behind"])
def test_what_leaves_a_batch_keeps_no_other_sequence_alive(leaving):
    runner = runner_for("mamba2", state_size=256)
    before = baseline_bytes()
    kept, *others = decoding(runner, 6)
    size = kept.nbytes
    assert size == runner.footprint.mark_bytes(3)
    if leaving == "compact":
        kept.compact()
    elif leaving == "left behind":
        mx.eval(runner.forward([Span(cache, [5]) for cache in others]).state)
    else:
        kept = kept.mark() if leaving == "mark" else kept.fork(kept.mark())
        mx.eval(kept.arrays())
    del others
    assert size <= held_bytes() - before < 1.5 * size


class CountingOps(Ops):
    def __init__(self):
        self.states = 0

    def gated_delta(self, weights, projected, history, state):
        self.states += len(state)
        return super().gated_delta(weights, projected, history, state)


@pytest.mark.parametrize("architecture", ["qwen3_5", "qwen3_next"])
def test_a_draft_writes_two_states_and_its_replay_reads_no_weight(architecture):
    runner = prepare(architecture, CountingOps())
    (cache,), runner.ops.states = decoding(runner, 1), 0
    step = runner.forward([Span(cache, TEXTS[0][:12], 12, range(1, 12))])
    mx.eval(step.logits, step.state)
    cache.rewind(step.marks[0][6])
    assert lazy_ops(cache.arrays())["QuantizedMatmul"] == 0
    assert runner.ops.states == 2 * len(cache.recurrent.caches)


def test_replay_frees_the_length_of_a_draft_from_the_size_of_the_state():
    allowance = Allowance(most_bytes=1000, weight_bytes=200, fixed=True, wired=False)
    budget = Budget(allowance, Footprint(growing=(), bounded=((25, 1),)))
    assert [budget.draft_rows(sequences, replays=True) for sequences in (1, 4, 5)] == [63, 63, 0]
    assert budget.draft_rows(1, replays=False) == 4


def test_merged_projections_hold_no_weight_twice():
    module = hybrids.build("qwen3_5", hidden_size=512)
    before = baseline_bytes()
    install_kernels(module, Ops())
    assert held_bytes() - before < module.layers[0].linear_attn.in_proj_z.weight.nbytes / 2
    runner = Runner(module, Ops())
    merged, apart = (
        lazy_ops(each.forward([Span(each.new_cache(), [5])]).logits)["QuantizedMatmul"]
        for each in (runner, Runner(hybrids.build("qwen3_5", hidden_size=512), Ops()))
    )
    assert merged <= apart - 3 * 2


def test_a_layer_that_mixes_the_sequences_of_a_stack_runs_per_sequence(caplog):
    def leaking(stock, layer, x, mask=None, cache=None):
        if cache[0] is not None:
            cache[0] = cache[0][::-1]
        return stock(layer, x, mask, cache)

    module = hybrids.build("lfm2")
    for layer in module.layers[::2]:
        intercept(layer.conv, leaking)
    runner = Runner(module, Ops())
    assert (runner.packing, runner.captures) == (Packing.ROUTED, False)
    assert runner.packing_error < 1e-3
    assert float(re.search(r"off by (\S+)", caplog.text)[1]) > probe.TOLERANCE
    assert "recurrent layers per sequence" in caplog.text
