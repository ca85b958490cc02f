from collections import Counter

import numpy as np
import pytest

from tests.support.driving import text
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
