import io
from collections import Counter

import mlx.core as mx
import numpy as np
import pytest

from ds4.engine.request import Request, Sampling
from ds4.engine.sampling.logit_shifts import LogitShifts
from ds4.engine.sampling.sampler import Row, draw
from ds4.engine.sequence import Sequence
from ds4.kernels.ops import Ops
from tests.support.driving import Reply, text
from tests.support.reference import cold_distributions


def test_a_seed_repeats_and_no_seed_does_not(drive):
    driver = drive()
    seeded = [driver.run(text(9), 12, temperature=1.5, seed=seed).ids for seed in (1, 1, 2)]
    unseeded = [driver.run(text(9), 12, temperature=1.5).ids for _ in range(2)]
    assert seeded[0] == seeded[1] != seeded[2]
    assert unseeded[0] != unseeded[1]


@pytest.mark.parametrize(
    "narrowest", [{"top_k": 1}, {"top_p": 0.0}, {"min_p": 1.0}, {"temperature": 1e-30}]
)
def test_the_narrowest_filter_is_greedy(drive, narrowest):
    driver = drive()
    assert (
        driver.run(text(9), 8, **{"temperature": 2, **narrowest}).ids == driver.run(text(9), 8).ids
    )


def test_draws_follow_the_tempered_top_k_distribution(drive):
    driver = drive()
    replies = [driver.submit([5], 1, temperature=0.7, top_k=3, seed=seed) for seed in range(600)]
    driver.wait(*replies)
    logprobs = cold_distributions(driver.folder, [5])[0]
    top = np.argsort(-logprobs)[:3]
    weights = np.exp(logprobs[top] / 0.7)
    counts = Counter(reply.ids[0] for reply in replies)
    assert set(counts) == set(top)
    assert [counts[token] / 600 for token in top] == pytest.approx(
        weights / weights.sum(), abs=0.06
    )


def test_logit_bias_steers_but_logprobs_stay_the_models(drive):
    driver = drive()
    favourite = driver.run(text(9), 1).ids[0]
    assert driver.run(text(9), 1, logit_bias={favourite: -100}).ids != [favourite]
    forced = driver.run(text(9), 4, logit_bias={77: 100})
    assert forced.ids == [77] * 4
    driver.assert_cold(forced)


def test_presence_and_frequency_penalties_follow_their_formula(drive, overlap):
    driver = drive()
    prompt, bias = text(9), {10: 9.0, 11: 9.0, 12: 9.0}
    reply = driver.run(prompt, 24, logit_bias=bias, presence_penalty=0.8, frequency_penalty=0.7)
    rows = cold_distributions(driver.folder, prompt + reply.ids)[len(prompt) - 1 :]
    for position, token in enumerate(reply.ids):
        scores = rows[position].copy()
        scores[list(bias)] += 9
        for seen, count in Counter(reply.ids[:position]).items():
            scores[seen] -= 0.8 + 0.7 * count
        assert token == scores.argmax()
    assert reply.ids != driver.run(prompt, 24, logit_bias=bias).ids


def test_repetition_penalty_covers_the_prompt_and_the_reply(drive, overlap):
    driver = drive()
    prompt = text(9) + driver.run(text(9), 20).ids
    assert set(driver.run(prompt, 30).ids) & set(prompt)
    penalised = driver.run(prompt, 30, repetition_penalty=1000.0).ids
    assert len(set(penalised) - set(prompt)) == 30


def test_top_logprobs_are_the_best_in_order(drive, overlap):
    driver = drive()
    reply = driver.run(text(9), 3, temperature=1, seed=0, logprobs=4)
    rows = cold_distributions(driver.folder, text(9) + reply.ids)[8:]
    for token, row in zip(reply.tokens, rows, strict=False):
        best = np.argsort(-row)[:4]
        assert [pair[0] for pair in token.top] == list(best)
        assert [pair[1] for pair in token.top] == pytest.approx(row[best], abs=1e-3)
    assert driver.run(text(9), 1, logprobs=None).tokens[0].logprob is None


MIXED = [
    {"temperature": 1.0, "top_k": 20, "top_p": 0.95, "presence_penalty": 1.5, "logprobs": None},
    {"temperature": 0, "repetition_penalty": 1.5, "logprobs": 3},
    {"temperature": 2.0, "min_p": 0.05, "logit_bias": {7: 4.0}, "frequency_penalty": 0.5},
    {"temperature": 0.8, "top_p": 0.7, "logprobs": 1, "mask": np.full(16, 0x55555555, np.int32)},
]


def test_rows_with_different_rules_draw_together_what_they_draw_alone(drive, overlap):
    driver = drive()
    alone = [driver.run(text(9, seed), 12, seed=seed, **rules) for seed, rules in enumerate(MIXED)]
    with driver.paused():
        together = [
            driver.submit(text(9, seed), 12, seed=seed, **rules) for seed, rules in enumerate(MIXED)
        ]
    driver.wait(*together)
    for reply, expected in zip(together, alone, strict=True):
        assert reply.ids == expected.ids
        for token, same in zip(reply.tokens, expected.tokens, strict=True):
            assert token.logprob == pytest.approx(same.logprob, abs=1e-3)
            assert dict(token.top) == pytest.approx(dict(same.top), abs=1e-3)
    assert [len(reply.tokens[0].top) for reply in together] == [0, 3, 0, 1]


def test_the_samplers_graph_does_not_grow_with_the_rows():
    def nodes(copies):
        rows = []
        for rules in map(dict, MIXED * copies):
            mask, logprobs = rules.pop("mask", None), rules.pop("logprobs", 0)
            request = Request(
                prompt=text(9), max_tokens=9, sampling=Sampling(**rules), logprobs=logprobs
            )
            rows.append(Row(Sequence(0, request, Reply([])), 9, mask))
        dot = io.StringIO()
        mx.export_to_dot(dot, *draw(mx.zeros((len(rows), 300)), rows, Ops()).arrays())
        return dot.getvalue().count("label")

    assert 0 < nodes(8) <= nodes(1)


def test_min_tokens_holds_back_the_stop_ids(drive, overlap):
    driver = drive()
    eager = {"stop_ids": frozenset({77, 10**6}), "logit_bias": {77: 100}}
    assert driver.run(text(9), 9, **eager).ids == []
    reply = driver.run(text(9), 9, min_tokens=4, **eager)
    assert (reply.ids, reply.outcome.reason) == (driver.run(text(9), 4).ids, "stop")


def test_min_tokens_yields_to_a_mask_that_allows_only_a_stop(drive):
    mask = np.zeros(16, np.int32)
    mask[2] = 1 << 13
    reply = drive().run(text(9), 9, temperature=1, stop_ids={77}, min_tokens=4, mask=mask)
    assert (reply.ids, reply.outcome.reason) == ([], "stop")


def test_penalties_read_each_token_once_and_forget_drafts():
    def totals(ids, shifts):
        return {token: shift for token, shift in enumerate(np.bincount(ids, shifts)) if shift}

    sampling = Sampling(presence_penalty=1, frequency_penalty=0.25, logit_bias={5: 8})
    shifts = LogitShifts(sampling, prompt_length=2)
    assert totals(*shifts.after([1, 2, 5, 6, 6])) == {5: 6.75, 6: -1.5}
    # The tokens that were read are spoiled, so reading them again would show.
    assert totals(*shifts.after([0] * 5, drafted=(6, 7, 7))) == {5: 6.75, 6: -1.75, 7: -1.5}
    assert totals(*shifts.after([0] * 5 + [5])) == {5: 6.5, 6: -1.5}
