"""With --kv-bits, every path equals a model whose ordinary cache rounds what it is given."""

import logging
from contextlib import closing

import mlx.core as mx
import numpy as np
import pytest
from mlx_lm.models.cache import KVCache, make_prompt_cache

from ds4.cache.disk import tier
from ds4.cli.options import add_settings, new_parser, read_settings
from ds4.errors import ModelError
from ds4.kernels.ops import Ops
from ds4.model.forward.probe import Packing
from ds4.model.forward.runner import Runner
from ds4.model.forward.span import Span
from ds4.model.state.quantized import QuantizedCache, quantize_caches
from ds4.settings import Speculation
from tests.support.drafts import Oracle, assert_partly_accepted, open_gate
from tests.support.driving import Driver, text
from tests.support.reference import load_model

LATENT = {"qk_rope_head_dim": 32}
TEXTS = [text(70, seed) for seed in range(3)]


class Rounding(KVCache):
    def __init__(self, bits):
        super().__init__()
        self.width = bits

    def update_and_fetch(self, keys, values):
        form = {"group_size": 32, "bits": self.width}
        rounded = (mx.dequantize(*mx.quantize(x, **form), **form) for x in (keys, values))
        return super().update_and_fetch(*rounded)


def rounded_logits(folder, tokens, bits):
    module, _ = load_model(folder)
    stock = make_prompt_cache(module)
    cache = [Rounding(bits) if bits and type(layer) is KVCache else layer for layer in stock]
    return np.array(module(mx.array([tokens]), cache=cache)[0])


class Bench:
    def __init__(self, folder, bits):
        module, _ = load_model(folder)
        quantize_caches(module, bits, "tiny")
        self.runner = Runner(module, Ops())
        self.cold = [rounded_logits(folder, tokens, bits) for tokens in TEXTS]
        self.rounding = np.abs(self.cold[0] - rounded_logits(folder, TEXTS[0], None)).mean()

    def advance(self, caches, counts, stops=()):
        parts = [slice(c.length, c.length + n) for c, n in zip(caches, counts, strict=True)]
        spans = zip(caches, TEXTS, parts, counts, strict=False)
        step = self.runner.forward(
            [Span(c, tokens[part], n, stops) for c, tokens, part, n in spans]
        )
        expected = np.concatenate(
            [cold[part] for cold, part in zip(self.cold, parts, strict=False)]
        )
        # A value on the edge between two codes may fall either way, so a few rows can differ a bit.
        assert np.abs(np.array(step.logits) - expected).mean() < self.rounding / 5
        return step


@pytest.fixture(
    scope="module",
    params=[
        ("qwen3", 8),
        ("qwen3", 4),
        ("qwen3_5", 4),
        ("gemma4_text", 4),
        ("gpt_oss", 4),
        ("deepseek_v3", 4),
    ],
    ids=str,
)
def bench(request, tiny_model):
    architecture, bits = request.param
    latent = architecture == "deepseek_v3"
    options = {"config": LATENT} if latent else {}
    bench = Bench(tiny_model(architecture, script=None, **options).path, bits)
    assert bench.runner.packing is (Packing.SPLIT if latent else Packing.ROUTED)
    return bench


def test_batches_marks_and_forks(bench):
    caches = [bench.runner.new_cache() for _ in TEXTS]
    for counts in [(30, 3, 18), (1, 1, 1), (1, 5, 2)]:
        bench.advance(caches, counts)
    cache = caches[0]
    early, late = bench.advance([cache], [6], stops=[2, 5]).marks[0]
    fork = cache.fork(late)
    cache.rewind(early)
    bench.runner.forward([Span(cache, [200, 201, 202, 203])])
    cache.rewind(early)
    for count in (1, 20, 1):
        bench.advance([cache], [count])
        bench.advance([fork], [count])
    assert cache.nbytes == fork.nbytes == bench.runner.footprint.cache_bytes(cache.length)


@pytest.mark.parametrize("bits", [8, 4])
def test_a_value_takes_its_bits_and_one_more(tiny_model, bits):
    module, _ = load_model(tiny_model(dtype="bfloat16").path)
    plain = Runner(module, Ops()).footprint.row_bytes(100)
    quantize_caches(module, bits, "tiny")
    assert Runner(module, Ops()).footprint.row_bytes(100) == plain * (bits + 1) // 16


@pytest.mark.parametrize("kernels", ["off", "auto"])
def test_the_engine_decodes_from_the_codes_and_warm_equals_cold(drive, kernels, monkeypatch):
    driver = drive(kv_bits=4, kernels=kernels)
    monkeypatch.setattr(QuantizedCache, "_unpack", lambda *_: pytest.fail("unpacked"))
    first = driver.run(text(12), 8)
    warm = driver.run([*first.prompt, *first.ids, 5, 6], 8)
    assert warm.resume.cached >= 19
    logits = rounded_logits(driver.folder, warm.prompt + warm.ids[:-1], 4)[len(warm.prompt) - 1 :]
    logprobs = logits - np.log(np.exp(logits).sum(axis=1, keepdims=True))
    assert warm.logprobs == pytest.approx(logprobs[range(8), warm.ids], abs=1e-3)


def test_draft_trees(drive, steps, monkeypatch):
    open_gate(monkeypatch)
    oracle = Oracle([], tree=True).install(monkeypatch)
    driver = drive(kv_bits=4, speculation=Speculation(tree_budget=8))
    plain = driver.run(text(20), 20)
    oracle.truths.append(plain.prompt + plain.ids)
    drafted = driver.run(text(20), 20)
    assert drafted.logprobs == pytest.approx(plain.logprobs, abs=1e-3)
    assert_partly_accepted(drafted)
    assert [9] in steps


def test_a_head_size_that_does_not_divide_is_refused(drive):
    with pytest.raises(ModelError, match=r"--kv-bits cannot be used with tiny-qwen3: .* 48 values"):
        drive(config={"head_dim": 48}, kv_bits=8)


def test_a_model_that_reaches_into_its_cache_is_refused(tiny_model, monkeypatch):
    module, _ = load_model(tiny_model().path)
    monkeypatch.setattr(type(module), "__call__", lambda self, tokens, cache: cache[0].keys)
    with pytest.raises(ModelError, match="reads its cache directly"):
        quantize_caches(module, 8, "tiny")


@pytest.mark.parametrize("architecture", ["mamba2", "deepseek_v4"])
def test_a_model_with_nothing_to_quantize_says_so_and_runs(drive, architecture, caplog):
    with caplog.at_level(logging.WARNING):
        driver = drive(architecture, kv_bits=8)
    assert "--kv-bits changes nothing" in caplog.text
    driver.assert_cold(driver.run(text(9), 3))


def test_the_flag(capsys):
    parser = new_parser("ds4", "")
    add_settings(parser)
    assert read_settings(parser.parse_args(["--kv-bits", "4"])).kv_bits == 4
    with pytest.raises(SystemExit):
        parser.parse_args(["--kv-bits", "5"])
    assert "--kv-bits: invalid choice" in capsys.readouterr().err


def test_checkpoints_on_disk_serve_only_the_same_setting(tiny_model, tmp_path, monkeypatch):
    monkeypatch.setattr(tier, "SETTLE_SECONDS", 0)
    folder, replies = tiny_model(script=None).path, []
    for bits in (4, 8, None, 4):
        disk = {"kv_disk_dir": tmp_path, "kv_cache_min_tokens": 32}
        with closing(Driver(folder, kv_bits=bits, **disk)) as driver:
            replies.append(driver.run(text(50), 3))
    assert [reply.resume.source for reply in replies] == ["none", "none", "none", "disk"]
    assert replies[-1].logprobs == pytest.approx(replies[0].logprobs, abs=1e-3)
