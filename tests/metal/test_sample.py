import random
from dataclasses import replace

import mlx.core as mx
import pytest

from ds4.kernels.ops import Ops
from ds4.kernels.reference_sampling import Draw
from tests.metal.backend import FLOATS, normal

FILTERS = [
    Draw(0, 0.0),
    Draw(0, 1.0),
    Draw(0, 1e-5),
    Draw(0, 50.0),
    Draw(0, 5.0, top_k=1),
    Draw(0, 5.0, top_k=2),
    Draw(0, 9.0, top_k=40),
    Draw(0, 9.0, top_k=900),
    Draw(0, 1.0, top_k=2**40),
    Draw(0, 2.0, top_p=0.0),
    Draw(0, 9.0, top_p=0.02),
    Draw(0, 3.0, top_p=0.6),
    Draw(0, 3.0, min_p=0.3),
    Draw(0, 3.0, min_p=1.0),
    Draw(0, 4.0, top_k=12, top_p=0.5),
    Draw(0, 2.0, top_k=50, top_p=0.9, min_p=0.2),
]


def keyed(filters):
    keys = random.Random(1)
    return [replace(draw, key=keys.getrandbits(64)) for draw in filters]


def check(ops, logits, draws):
    tokens = ops.sample(logits, draws)
    assert tokens.dtype == mx.uint32
    assert tokens.tolist() == Ops().sample(logits, draws).tolist()
    assert ops.launches == {"sample_peaks": 1, "sample_pick": 1}
    return tokens.tolist()


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("shift", [0, -20], ids=["mixed", "negative"])
def test_every_filter_draws_the_reference_token(ops, dtype, shift):
    draws = keyed(FILTERS * 2)
    check(ops, (normal(0, (len(draws), 1001)) * 3 + shift).astype(dtype), draws)


@pytest.mark.parametrize("vocabulary", [256, 151_937])
def test_the_smallest_vocabulary_and_a_real_one(ops, vocabulary):
    draws = keyed(FILTERS[::3])
    logits = normal(1, (len(draws), vocabulary), mx.bfloat16) * 3
    logits[:2, -1] = 40
    assert check(ops, logits, draws)[0] == vocabulary - 1


@pytest.mark.parametrize(
    ("draw", "kept"),
    [
        (Draw(0, 1.0, top_k=3), {5, 40, 41, 1000}),
        (Draw(0, 1.0, top_p=0.25), {5}),
        (Draw(0, 1.0, top_p=0.35), {5, 40}),
        (Draw(0, 1.0, top_k=2, top_p=0.5), {5}),
        (Draw(0, 1.0, min_p=0.6), {5, 40}),
        (Draw(0, 1.0, top_k=100), {5, 40, 41, 1000, 7}),
    ],
)
def test_exactly_the_kept_tokens_are_drawn_and_ties_are_kept(ops, draw, kept):
    row = mx.full((1001,), -mx.inf)
    row[mx.array([5, 40, 41, 1000, 7])] = mx.log(mx.array([0.3, 0.24, 0.16, 0.16, 0.14]))
    logits = mx.tile(row.astype(mx.bfloat16), (32, 1))
    assert set(check(ops, logits, keyed([draw] * 32))) == kept


def test_greedy_ties_go_to_the_lowest_id(ops):
    logits = mx.zeros((2, 1001))
    logits[0, mx.array([900, 70, 71])] = 1
    assert check(ops, logits, keyed(FILTERS[:2]))[0] == 70


@pytest.mark.parametrize("value", [mx.nan, mx.inf, -mx.inf])
def test_broken_logits_end_with_a_token_in_the_vocabulary(ops, value):
    logits = normal(2, (len(FILTERS), 1001))
    logits[::2] = value
    logits[1::2, 0] = value
    assert max(ops.sample(logits, keyed(FILTERS)).tolist()) < 1001


@pytest.mark.parametrize(("vocabulary", "temperature"), [(1001, 0.0), (100, 1.0)])
def test_a_greedy_batch_or_a_tiny_vocabulary_takes_the_reference(ops, vocabulary, temperature):
    logits, draws = normal(3, (2, vocabulary)), keyed([Draw(0, temperature)] * 2)
    assert ops.sample(logits, draws).tolist() == Ops().sample(logits, draws).tolist()
    assert not ops.launches
