"""Replies with drafts equal replies without, whatever the drafts say."""

import numpy as np
import pytest

from ds4.settings import Speculation
from tests.model.hybrids import STACKED
from tests.support.drafts import Oracle, assert_partly_accepted, assert_same_reply
from tests.support.driving import text

pytestmark = pytest.mark.usefixtures("eager")

EVEN_TOKENS = np.full(64, 0x55555555, np.int32)
REQUESTS = [
    (text(30, 0), {}),
    (text(5, 1), {"temperature": 1.0, "top_k": 20, "seed": 4}),
    (text(18, 2), {"temperature": 0.8, "seed": 5, "frequency_penalty": 0.9}),
    (text(11, 3), {"mask": EVEN_TOKENS}),
]


@pytest.fixture
def oracle(monkeypatch):
    return Oracle([]).install(monkeypatch)


def learn(driver, oracle, prompt, limit=24, **options):
    """Runs a request that the oracle knows nothing of, and then teaches it the reply."""
    plain = driver.run(prompt, limit, **options)
    assert plain.outcome.drafts.drafted == 0
    oracle.truths.append(prompt + plain.ids)
    return plain


def check_alone_and_batched(driver, oracle):
    plain = [learn(driver, oracle, prompt, **options) for prompt, options in REQUESTS]
    alone = [driver.run(prompt, 24, **options) for prompt, options in REQUESTS]
    with driver.paused():
        batch = [driver.submit(prompt, 24, **options) for prompt, options in REQUESTS]
        stranger = driver.submit(text(9, 7), 24)
    driver.wait(*batch, stranger)
    for speculated, expected in zip(alone + batch, plain * 2, strict=True):
        assert_same_reply(speculated, expected)
        assert_partly_accepted(speculated)
    driver.assert_cold(stranger)


def test_chains(drive, architecture, overlap, oracle):
    check_alone_and_batched(drive(architecture), oracle)


@pytest.mark.parametrize("other", ["gemma4_text", "gpt_oss", "deepseek_v3", "mamba2"])
def test_chains_on_other_architectures(drive, other, oracle):
    check_alone_and_batched(drive(other), oracle)


@pytest.mark.parametrize(("hybrid", "kernels"), [("qwen3_next", "auto"), ("lfm2", "off")])
def test_chains_on_other_hybrids(drive, hybrid, kernels, oracle):
    check_alone_and_batched(drive(hybrid, STACKED[hybrid], kernels=kernels), oracle)


@pytest.mark.parametrize("kernels", ["off", "auto"])
def test_trees_keep_a_scattered_path(drive, overlap, oracle, steps, kernels):
    oracle.tree = True
    driver = drive(speculation=Speculation(tree_budget=8), kernels=kernels)
    check_alone_and_batched(driver, oracle)
    assert [9] in steps


def test_a_cache_that_cannot_branch_verifies_a_chain(drive, oracle, steps):
    oracle.tree = True
    driver = drive("qwen3_5", speculation=Speculation(tree_budget=8))
    plain = learn(driver, oracle, text(3))
    steps.clear()
    assert_same_reply(driver.run(text(3), 24), plain)
    assert max(map(max, steps)) == 5


@pytest.mark.parametrize("tree", [False, True], ids=["chain", "tree"])
@pytest.mark.parametrize("ending", ["stop id", "stop string"])
def test_an_end_inside_an_accepted_draft(drive, architecture, overlap, oracle, ending, tree):
    oracle.period, oracle.tree = 1000, tree
    driver = drive(architecture, speculation=Speculation(tree_budget=8))
    options = {"temperature": 2, "seed": 1}
    plain = learn(driver, oracle, text(20), **options)
    driver.engine._mail.put(lambda loop: loop.cache.shrink(0))
    assert plain.ids[8] not in plain.ids[:8]
    if ending == "stop id":
        options["stop_ids"] = frozenset({plain.ids[8]})
    else:
        options["on_token"] = lambda reply: len(reply.ids) == 9

    stopped = driver.run(text(20), 24, **options)
    assert (stopped.outcome.reason, stopped.outcome.generated) == ("stop", 9)
    assert stopped.ids == plain.ids[: 8 if ending == "stop id" else 9]
    assert stopped.outcome.drafts.accepted == 7

    after = driver.run(text(20) + plain.ids[:9] + text(3, 5))
    assert after.resume.cached == 29
    driver.assert_cold(after)


def test_forced_tokens_cut_a_draft_short(drive, architecture, overlap, oracle):
    oracle.period = 1000
    driver = drive(architecture)
    learn(driver, oracle, text(20))

    def force(reply):
        if len(reply.ids) == 3:
            reply.forced = [50, 51]

    reply = driver.run(text(20), 12, on_token=force)
    assert reply.ids[3:5] == [50, 51]
    assert reply.outcome.drafts.accepted == 2
    driver.assert_cold(reply)


def test_the_counts_add_up_and_a_draft_never_passes_the_limit(drive, overlap, oracle):
    oracle.period = 1000
    driver = drive()
    assert learn(driver, oracle, text(20)).outcome.drafts.rounds == 23
    drafts = driver.run(text(20), 13).outcome.drafts
    assert (drafts.rounds, drafts.drafted, drafts.accepted) == (3, 9, 9)


def test_a_drafter_that_raises_costs_only_its_drafts(drive, oracle, caplog):
    oracle.truths = None
    driver = drive()
    driver.assert_cold(driver.run(text(9)))
    assert caplog.text.count("oracle failed") == 1
