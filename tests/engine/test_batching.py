import numpy as np
import pytest

from ds4.model import device
from tests.support.driving import WIDE, text


def only(vocabulary, ids):
    bits = np.zeros(-(-vocabulary // 32) * 32, np.uint8)
    bits[list(ids)] = 1
    return np.packbits(bits, bitorder="little").view(np.int32)


def test_eight_concurrent_requests_each_match_their_solo_run(drive, architecture, overlap, steps):
    driver = drive(architecture, checkpoint_mb=0, prefill_chunk=32)
    requests = [
        (text(length, seed), 9 + 2 * seed, {"temperature": seed % 2, "seed": seed})
        for seed, length in enumerate((1, 5, 90, 17, 33, 2, 64, 21))
    ]
    solo = [driver.run(prompt, limit, **options) for prompt, limit, options in requests]
    with driver.paused():
        batch = [driver.submit(prompt, limit, **options) for prompt, limit, options in requests]
    driver.wait(*batch)

    assert max(map(len, steps)) >= 7
    for alone, together in zip(solo, batch, strict=True):
        assert together.ids == alone.ids
        driver.assert_cold(together)


def test_a_long_prompt_does_not_freeze_a_stream(drive, overlap):
    driver = drive(prefill_chunk=16)
    with driver.paused():
        stream = driver.submit(text(3), 400)
        seen = []
        long = driver.submit(text(160, 1), 1, on_progress=lambda _: seen.append(len(stream.tokens)))
    driver.wait(long)
    driver.engine.release(stream.ticket)

    assert len(seen) >= 10
    assert all(later > earlier for earlier, later in zip(seen, seen[1:], strict=False))  # noqa: RUF007


def test_a_short_prompt_overtakes_a_long_one(drive):
    driver = drive(prefill_chunk=32)
    with driver.paused():
        long = driver.submit(text(400), 1)
        seen = []
        short = driver.submit(text(8, 1), 1, on_token=lambda _: seen.append(long.progressed[-1]))
    driver.wait(long, short)
    assert seen[0] <= min(device.matmul_tile(), 32)


def test_requests_past_the_batch_size_wait_their_turn(drive, steps):
    driver = drive(max_batch=2)
    with driver.paused():
        replies = [driver.submit(text(9, seed)) for seed in range(5)]
    driver.wait(*replies)
    assert max(map(len, steps)) == 2
    assert [len(reply.tokens) for reply in replies] == [6] * 5


def test_steered_requests_beside_a_plain_one(drive, architecture, overlap):
    driver = drive(architecture, checkpoint_mb=0)
    options = [
        {},
        {"mask": only(driver.profile.vocabulary, (7, 40, 99))},
        {"presence_penalty": 2.0, "repetition_penalty": 1.3},
    ]
    solo = [driver.run(text(12, seed), 10, **own) for seed, own in enumerate(options)]
    with driver.paused():
        batch = [driver.submit(text(12, seed), 10, **own) for seed, own in enumerate(options)]
    driver.wait(*batch)
    assert [reply.ids for reply in batch] == [reply.ids for reply in solo]
    assert set(batch[1].ids) <= {7, 40, 99}
    assert not set(batch[0].ids) <= {7, 40, 99}


def test_each_mask_follows_the_token_before_it(drive, overlap):
    driver = drive()
    vocabulary = driver.profile.vocabulary

    def count_up(reply):
        reply.mask = only(vocabulary, [reply.ids[-1] + 1])

    reply = driver.run(text(5), 6, mask=only(vocabulary, [30]), on_token=count_up)
    assert reply.ids == [30, 31, 32, 33, 34, 35]


@pytest.mark.parametrize("forced", [[50], [50, 51, 52]])
def test_forced_tokens_replace_sampled_ones(drive, architecture, overlap, forced):
    driver = drive(architecture)

    def force(reply):
        if len(reply.tokens) == 4:
            reply.forced = forced

    reply = driver.run(text(20), 12, on_token=force)
    assert reply.ids[4 : 4 + len(forced)] == forced
    assert len(reply.ids) == reply.outcome.generated == 12
    driver.assert_cold(reply)


def test_forced_tokens_stop_at_the_limit(drive, overlap):
    reply = drive().run(text(5), 3, on_token=lambda reply: reply.forced.extend([50, 51, 52]))
    assert (reply.ids[1:], reply.outcome.reason) == ([50, 51], "length")


def test_a_stop_id_ends_the_reply_and_is_not_shown(drive, overlap):
    driver = drive()
    free = driver.run(text(9), 8, temperature=1, seed=3)
    stopped = driver.run(text(9), 8, temperature=1, seed=3, stop_ids=frozenset({free.ids[5]}))
    assert stopped.ids == free.ids[: free.ids.index(free.ids[5])]
    assert (stopped.outcome.reason, stopped.outcome.generated) == ("stop", len(stopped.ids) + 1)


def test_a_limit_wastes_no_step(drive, overlap, steps):
    driver = drive()
    steps.clear()
    driver.run(text(10), 5)
    driver.idle_status()
    assert steps == [[10], [1], [1], [1], [1]]


def test_overlap_queues_a_step_before_the_token_ahead_of_it_is_read(drive, overlap, steps):
    driver = drive()
    steps.clear()
    queued = []
    driver.run(text(10), 5, on_token=lambda _: queued.append(len(steps)))
    # The first token is always read at once.
    assert queued == ([1, 3, 4, 5, 5] if overlap else [1, 2, 3, 4, 5])


@pytest.mark.parametrize(
    "limit", [{"max_batch": 3}, {"memory_mb": 4}], ids=["for places", "for memory"]
)
def test_a_newcomer_does_not_wait_for_another_requests_many_choices(drive, overlap, limit):
    driver, group, newcomers, seen = drive(config=WIDE, **limit), object(), [], []

    def arrive(reply):
        if len(reply.tokens) == 5:
            newcomers.append(driver.submit(text(9, 1), 2, on_token=look))

    def look(_):
        seen.append(max(len(choice.tokens) for choice in choices))

    def choose(seed, **options):
        return driver.submit(text(60), 40, temperature=1, seed=seed, **options)

    with driver.paused():
        choices = [choose(i, group=group, on_token=None if i else arrive) for i in range(12)]
    driver.wait(*choices)
    driver.wait(*newcomers)
    assert seen[0] < 10
    for seed, choice in enumerate(choices[:6]):
        driver.wait(alone := choose(seed))
        assert choice.ids == alone.ids
