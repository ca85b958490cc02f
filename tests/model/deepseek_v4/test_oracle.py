"""However its tokens are fed, our V4 computes what transformers' does."""

import json
from contextlib import closing

import mlx.core as mx
import numpy as np
import pytest

from ds4.cache.disk import tier
from ds4.kernels.ops import Ops
from ds4.model.architectures.deepseek_v4 import mixing
from ds4.model.forward.runner import Runner
from ds4.model.forward.span import Span
from tests.support.deepseek_v4 import SMALL, build_oracle, oracle_logits
from tests.support.driving import Driver
from tests.support.folders import prepared

pytestmark = pytest.mark.oracle

TEXTS = np.random.default_rng(1).integers(0, SMALL["vocab_size"], (3, 270)).tolist()


@pytest.fixture(scope="module")
def oracle():
    return build_oracle()


@pytest.fixture(scope="module")
def expected(oracle):
    return [oracle_logits(oracle, text) for text in TEXTS]


@pytest.fixture(scope="module")
def folder(oracle, tmp_path_factory):
    folder = tmp_path_factory.mktemp("v4")
    oracle.save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def runner(folder):
    return Runner(load(folder), Ops())


def load(folder):
    return prepared(folder).runner.model


def assert_matches(logits, expected):
    np.testing.assert_allclose(np.array(logits), expected, atol=1e-3, rtol=0)


@pytest.fixture
def advance(runner, expected):
    def feed(caches, counts, stops=()):
        """Feeds each cache the next tokens of its text, and checks every row."""
        parts = [slice(c.length, c.length + n) for c, n in zip(caches, counts, strict=True)]
        step = runner.forward(
            [
                Span(cache, text[part], count, stops)
                for cache, text, part, count in zip(caches, TEXTS, parts, counts, strict=False)
            ]
        )
        rows = [logits[part] for logits, part in zip(expected, parts, strict=False)]
        assert_matches(step.logits, np.concatenate(rows))
        return step

    return feed


def test_whole(runner, advance):
    advance([runner.new_cache()], [270])


def test_in_chunks_with_odd_boundaries(runner, advance):
    cache = runner.new_cache()
    for count in (3, 2, 9, 1, 13, 99, 2, 126, 1, 14):
        advance([cache], [count])


def test_in_blocks_of_a_few_queries(runner, advance, monkeypatch):
    monkeypatch.setattr(mixing, "_MOST_SCORES", 600)
    advance([runner.new_cache()], [133])


def test_token_by_token(runner, advance):
    cache = runner.new_cache()
    for count in (*[1] * 32, 93, *[1] * 6, 122, *[1] * 6):
        advance([cache], [count])


def test_batched(runner, advance):
    caches = [runner.new_cache() for _ in TEXTS]
    for counts in [(61, 1, 30), (64, 2, 7), *[(1, 1, 1)] * 5, (5, 40, 3)]:
        advance(caches, counts)


def test_after_a_rewind_or_a_fork_to_any_point_of_a_span(runner, advance):
    cache = runner.new_cache()
    advance([cache], [122])
    marks = advance([cache], [9], stops=range(1, 10)).marks[0]
    for mark in marks[::3]:
        advance([cache.fork(mark)], [8])
    for mark in reversed(marks):
        cache.rewind(mark)
        runner.forward([Span(cache, [0] * 7)])
        cache.rewind(mark)
        advance([cache], [1 if mark.position % 2 else 7])


def test_the_layout_with_transformers_own_names(oracle, expected, tmp_path):
    oracle.save_pretrained(tmp_path, save_original_format=False)
    assert any("gate_up_proj" in name for name in mx.load(str(tmp_path / "model.safetensors")))
    assert_matches(load(tmp_path)(mx.array([TEXTS[0][:40]]))[0], expected[0][:40])


def test_the_config_in_deepseeks_spelling(oracle, expected, tmp_path):
    oracle.save_pretrained(tmp_path)
    (tmp_path / "config.json").write_text(json.dumps(SMALL))
    assert_matches(load(tmp_path)(mx.array([TEXTS[0][:140]]))[0], expected[0][:140])


def test_after_a_restore_from_disk(folder, expected, tmp_path, monkeypatch):
    monkeypatch.setattr(tier, "SETTLE_SECONDS", 0)
    # The mark falls inside a group of each compressor, and the rest completes both.
    for length, source, cached in [(252, "none", 0), (260, "disk", 251)]:
        with closing(Driver(folder, kv_disk_dir=tmp_path, kv_cache_min_tokens=32)) as driver:
            reply = driver.run(TEXTS[0][:length], 1, marks=(251,), logprobs=20)
        assert (reply.resume.source, reply.resume.cached) == (source, cached)
        logits = expected[0][length - 1]
        ids, logprobs = zip(*reply.tokens[0].top, strict=True)
        assert_matches(logprobs, logits[list(ids)] - np.logaddexp.reduce(logits))
