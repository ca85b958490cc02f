import mlx.core as mx
import numpy as np
import pytest

from ds4.kernels.reference_sampling import Draw
from tests.kernels.backends import each_backend, each_cpu, each_dtype, ops_for
from tests.kernels.references import Maker

CHANCES = np.array([0.1, 0.4, 0.05, 0.25, 0.2])


def keys(count):
    return np.random.default_rng(1).integers(0, 2**64, count, np.uint64).tolist()


def draw_many(backend, logits, count, **options):
    rows = mx.broadcast_to(mx.array(logits, mx.float32), (count, len(logits)))
    return np.array(ops_for(backend).sample(rows, [Draw(key, **options) for key in keys(count)]))


@each_backend
@pytest.mark.parametrize(
    ("options", "kept"),
    [
        ({"temperature": 1.0}, [0, 1, 2, 3, 4]),
        ({"temperature": 0.5}, [0, 1, 2, 3, 4]),
        ({"temperature": 1.0, "top_k": 2}, [1, 3]),
        ({"temperature": 1.0, "top_k": 10**30}, [0, 1, 2, 3, 4]),
        ({"temperature": 1.0, "top_p": 0.7}, [1, 3, 4]),
        ({"temperature": 1.0, "top_p": 0.0}, [1]),
        ({"temperature": 1.0, "min_p": 0.2}, [0, 1, 3, 4]),
        # Top-p takes its share of what top-k left, and the filters see the tempered chances.
        ({"temperature": 1.0, "top_k": 3, "top_p": 0.7}, [1, 3]),
        ({"temperature": 0.5, "min_p": 0.3}, [1, 3]),
    ],
    ids=str,
)
def test_draws_follow_the_filtered_distribution(backend, options, kept):
    count = 600 if backend == "plain" else 20_000
    expected = np.zeros(5)
    expected[kept] = CHANCES[kept] ** (1 / options["temperature"])
    expected /= expected.sum()
    seen = np.bincount(draw_many(backend, np.log(CHANCES), count, **options), minlength=5) / count
    assert (np.abs(seen - expected) <= 4 * np.sqrt(expected * (1 - expected) / count)).all()


@each_backend
def test_ties(backend):
    logits = [0.0, 2.0, 1.0, 2.0, 1.0, -np.inf]
    assert set(draw_many(backend, logits, 5, temperature=0)) == {1}
    assert set(draw_many(backend, logits, 100, temperature=1, top_k=3)) == {1, 2, 3, 4}
    assert set(draw_many(backend, logits, 100, temperature=1, top_p=0.1)) == {1, 3}
    assert set(draw_many(backend, logits, 100, temperature=1e6)) == {0, 1, 2, 3, 4}


@each_cpu
@each_dtype
def test_the_kernel_draws_the_reference_tokens(backend, dtype):
    settings = [
        (0, 0, 1, 0),
        (1e-6, 0, 1, 0),
        (1.5, 0, 1, 0),
        (0.7, 40, 1, 0),
        (1, 0, 0.9, 0),
        (50, 0, 0.5, 0),
        (2, 0, 1, 0.05),
        (1.2, 200, 0.8, 0.01),
    ] * 8
    draws = [Draw(key, *each) for key, each in zip(keys(64), settings, strict=True)]
    logits = Maker(dtype).noise(64, 3001, scale=3)
    logits[:, ::7] = -mx.inf
    tokens = ops_for(backend).sample(logits, draws)
    assert tokens.dtype == mx.uint32
    assert tokens.tolist() == ops_for("plain").sample(logits, draws).tolist()


@each_cpu
@pytest.mark.parametrize("logits", [[np.nan] * 3, [-np.inf] * 3, [1, np.nan, np.inf]], ids=str)
def test_broken_logits_still_give_a_token_of_the_vocabulary(backend, logits):
    assert draw_many(backend, logits, 4, temperature=1, top_k=2, top_p=0.5).max() < 3


@each_backend
def test_a_key_draws_the_token_of_the_first_release_alone_or_in_a_batch(backend):
    settings = [
        (1.0, 20, 0.95, 0),
        (0, 0, 1, 0),
        (1.5, 0, 1, 0),
        (0.7, 0, 0.8, 0),
        (2, 0, 1, 0.05),
        (3, 5, 1, 0),
        (50, 0, 0.5, 0),
        (1.2, 200, 0.8, 0.01),
    ] * 2
    released = [429, 750, 603, 905, 169, 106, 76, 672, 845, 259, 932, 165, 967, 47, 197, 513]
    draws = [Draw(key, *each) for key, each in zip(keys(16), settings, strict=True)]
    logits = mx.array(np.random.default_rng(2).normal(0, 2, (16, 1001)), mx.bfloat16)
    sample = ops_for(backend).sample
    assert sample(logits, draws).tolist() == released
    assert [sample(logits[row][None], [draws[row]]).item() for row in range(16)] == released
