"""The rebuild queue, with turns as bare tokens: the next prompt drops most of the reply."""

import pytest

from ds4.engine import rebuild
from ds4.model.forward.runner import Runner
from tests.support.driving import text

CHECKPOINT = 40


def turn(driver, seed=0, answer=100):
    reply = driver.run(text(CHECKPOINT + 3, seed), 8, marks=(CHECKPOINT,))
    return reply, text(CHECKPOINT, seed) + text(answer, seed + 50)


def after_chunks(monkeypatch, count, action):
    """Runs `action` on the engine thread, during that background chunk."""
    chunks, forward = [], Runner.forward

    def spy(self, spans):
        if spans[0].logits == 0:
            chunks.append(len(spans[0]))
            if len(chunks) == count:
                action()
        return forward(self, spans)

    monkeypatch.setattr(Runner, "forward", spy)


@pytest.mark.parametrize(("mode", "cached"), [("background", 140), ("lazy", CHECKPOINT)])
def test_the_next_turn_is_prefilled_unless_lazy(drive, architecture, mode, cached):
    driver = drive(architecture, rebuild=mode)
    reply, prefix = turn(driver)
    driver.engine.warm(reply.ticket, prefix, ())
    assert driver.idle_status().rebuilt_tokens == cached - CHECKPOINT
    second = driver.run(prefix + text(5, 9))
    assert second.resume.cached == cached
    driver.assert_cold(second)
    status = driver.idle_status()
    assert (status.rebuilt_tokens_used, status.rebuilt_tokens_wasted) == (cached - CHECKPOINT, 0)
    assert status.checkpoints == 1


def test_a_side_request_pauses_a_rebuild_and_nothing_is_done_twice(
    drive, architecture, monkeypatch, steps
):
    driver = drive(architecture, prefill_chunk=16)
    reply, prefix = turn(driver)
    side = []
    after_chunks(monkeypatch, 2, lambda: side.append(driver.submit(text(9, 7), 3)))
    steps.clear()
    driver.engine.warm(reply.ticket, prefix, ())
    assert driver.idle_status().rebuilt_tokens == 100
    assert steps == [[16], [16], [9], [1], [1], [16], [16], [16], [16], [4]]
    second = driver.run([*prefix, 9])
    assert (second.resume.cached, second.resume.source) == (140, "rebuild")
    driver.assert_cold(second)


def test_the_conversations_own_request_takes_over_what_is_done(drive, architecture, monkeypatch):
    driver = drive(architecture, prefill_chunk=16)
    reply, prefix = turn(driver)
    own = []
    after_chunks(monkeypatch, 2, lambda: own.append(driver.submit(prefix + text(5, 9))))
    driver.engine.warm(reply.ticket, prefix, ())
    status = driver.idle_status()
    assert own[0].resume.cached == CHECKPOINT + 32
    assert (status.rebuilt_tokens, status.rebuilt_tokens_used) == (32, 32)
    driver.assert_cold(own[0])


def test_a_newer_job_replaces_the_conversations_older_one(drive):
    driver = drive()
    first, prefix = turn(driver)
    again, _ = turn(driver)
    with driver.paused():
        driver.engine.warm(first.ticket, prefix, ())
        driver.engine.warm(again.ticket, text(CHECKPOINT) + text(30, 8), ())
    assert driver.idle_status().rebuilt_tokens == 30


def test_the_queue_is_bounded_and_keeps_the_longest(drive, monkeypatch):
    monkeypatch.setattr(rebuild, "MOST_JOBS", 2)
    driver = drive()
    turns = [turn(driver, seed, answer) for seed, answer in enumerate((50, 10, 11, 12))]
    with driver.paused():
        for reply, prefix in turns:
            driver.engine.warm(reply.ticket, prefix, ())
    assert driver.idle_status().rebuilt_tokens == 50 + 12


def test_a_regenerate_after_the_rebuild_leaves_it_whole(drive, architecture):
    driver = drive(architecture)
    reply, prefix = turn(driver)
    driver.engine.warm(reply.ticket, prefix, ())
    driver.idle_status()
    again, _ = turn(driver)
    assert again.resume.cached == CHECKPOINT
    driver.assert_cold(again)
    assert driver.run([*prefix, 9]).resume.cached == 140


def test_an_evicted_rebuild_counts_as_wasted(drive):
    driver = drive()
    reply, prefix = turn(driver)
    driver.engine.warm(reply.ticket, prefix, ())
    driver.idle_status()
    driver.engine._mail.put(lambda loop: loop.store.shrink(0))
    status = driver.idle_status()
    assert (status.rebuilt_tokens_used, status.rebuilt_tokens_wasted) == (0, 100)


def test_nothing_is_rebuilt_where_nothing_can_be_kept(drive):
    driver = drive(checkpoint_mb=0)
    reply, prefix = turn(driver)
    driver.engine.warm(reply.ticket, prefix, ())
    assert driver.idle_status().rebuilt_tokens == 0


def test_a_failed_rebuild_costs_only_time(drive, architecture, monkeypatch):
    driver = drive(architecture, prefill_chunk=16)
    reply, prefix = turn(driver)
    after_chunks(monkeypatch, 2, lambda: 1 / 0)
    driver.engine.warm(reply.ticket, prefix, ())
    assert driver.idle_status().rebuilds_queued == 0
    driver.assert_cold(driver.run([*prefix, 9]))


def test_a_rebuild_starts_over_when_no_mark_is_early_enough(drive, architecture):
    driver = drive(architecture)
    turn, prefix = driver.run(text(50)), text(10) + text(20, 1)
    driver.engine.warm(turn.ticket, prefix, ())
    assert driver.idle_status().healthy
    reply = driver.run([*prefix, 9])
    assert reply.resume.cached == 30
    driver.assert_cold(reply)


def test_a_failure_to_resume_a_rebuild_does_not_stop_the_engine(drive, monkeypatch):
    driver = drive()
    reply, prefix = turn(driver)
    with monkeypatch.context() as patch:
        patch.setattr(driver.loop.store, "take", lambda *args: 1 / 0)
        driver.engine.warm(reply.ticket, prefix, ())
        assert driver.idle_status().healthy
    driver.assert_cold(driver.run([*prefix, 9]))
