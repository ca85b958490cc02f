"""The rebuild queue, with turns as bare tokens: the next prompt drops most of the reply."""

import pytest

from ds4.cache import rebuild_queue
from ds4.model.forward.runner import Runner
from tests.support.driving import WIDE, text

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
    driver.engine.prefetch(reply.ticket, prefix, ())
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
    driver.engine.prefetch(reply.ticket, prefix, ())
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
    driver.engine.prefetch(reply.ticket, prefix, ())
    status = driver.idle_status()
    assert own[0].resume.cached == CHECKPOINT + 32
    assert (status.rebuilt_tokens, status.rebuilt_tokens_used) == (32, 32)
    driver.assert_cold(own[0])


def test_the_status_shows_a_rebuild_during_its_first_chunk(drive, monkeypatch):
    driver, seen = drive(), []
    reply, prefix = turn(driver)
    driver.idle_status()
    after_chunks(monkeypatch, 1, lambda: seen.append(driver.engine.status().rebuilds_queued))
    driver.engine.prefetch(reply.ticket, prefix, ())
    driver.idle_status()
    assert seen == [1]


def test_a_newer_job_replaces_the_conversations_older_one(drive):
    driver = drive()
    first, prefix = turn(driver)
    again, _ = turn(driver)
    with driver.paused():
        driver.engine.prefetch(first.ticket, prefix, ())
        driver.engine.prefetch(again.ticket, text(CHECKPOINT) + text(30, 8), ())
    assert driver.idle_status().rebuilt_tokens == 30


def test_the_queue_is_bounded_and_keeps_the_longest(drive, monkeypatch):
    monkeypatch.setattr(rebuild_queue, "MOST_JOBS", 2)
    driver = drive()
    turns = [turn(driver, seed, answer) for seed, answer in enumerate((50, 10, 11, 12))]
    with driver.paused():
        for reply, prefix in turns:
            driver.engine.prefetch(reply.ticket, prefix, ())
    assert driver.idle_status().rebuilt_tokens == 50 + 12


def test_a_regenerate_after_the_rebuild_leaves_it_whole(drive, architecture):
    driver = drive(architecture)
    reply, prefix = turn(driver)
    driver.engine.prefetch(reply.ticket, prefix, ())
    driver.idle_status()
    again, _ = turn(driver)
    assert again.resume.cached == CHECKPOINT
    driver.assert_cold(again)
    assert driver.run([*prefix, 9]).resume.cached == 140


def tool_loop(driver):
    """The last request of a loop, and a next prefix that leaves it early, with no reasoning."""
    reply = driver.run(text(600), 8, marks=(CHECKPOINT,))
    prefix = text(CHECKPOINT) + text(300, 50)
    driver.engine.prefetch(reply.ticket, prefix, ())
    assert driver.idle_status().rebuilt_tokens == 300
    return reply, prefix


def test_the_rebuild_after_a_tool_loop_leaves_the_loop_for_a_regenerate(drive, architecture):
    driver = drive(architecture)
    reply, prefix = tool_loop(driver)
    again = driver.run(reply.prompt)
    assert again.resume.cached == 599
    driver.assert_cold(again)
    assert driver.run([*prefix, 9]).resume.cached == 340


def test_without_room_for_both_the_next_turn_goes_before_a_regenerate(drive):
    driver = drive(config=WIDE, checkpoint_mb=2)
    _, prefix = tool_loop(driver)
    assert driver.run([*prefix, 9]).resume.cached == 340


def test_a_finished_loop_is_evicted_before_the_conversation_that_went_on_from_it(drive):
    driver = drive(config=WIDE)
    reply = driver.run(text(400), 8)
    prefix = text(350) + text(20, 50)
    driver.engine.prefetch(reply.ticket, prefix, ())
    status = driver.idle_status()
    assert status.checkpoints == 2
    driver.engine._mail.put(lambda loop: loop.cache.shrink(status.checkpoint_bytes - 1))
    assert driver.run([*prefix, 9]).resume.cached == 370


@pytest.mark.parametrize("kept", [CHECKPOINT, None], ids=["reasoning dropped", "all kept"])
def test_a_cut_reply_can_be_continued_after_its_rebuild(drive, architecture, kept):
    driver = drive(architecture)
    reply, _ = turn(driver)
    whole = reply.prompt + reply.ids
    prefix = whole[:kept] + text(40, 50)
    driver.engine.prefetch(reply.ticket, prefix, (), keeps_reply=True)
    driver.idle_status()
    continued = driver.run(whole)
    assert continued.resume.cached == len(whole) - 1
    driver.assert_cold(continued)
    assert driver.run([*prefix, 9]).resume.cached == len(prefix)


def test_an_evicted_rebuild_counts_as_wasted(drive):
    driver = drive()
    reply, prefix = turn(driver)
    driver.engine.prefetch(reply.ticket, prefix, ())
    driver.idle_status()
    driver.engine._mail.put(lambda loop: loop.cache.shrink(0))
    status = driver.idle_status()
    assert (status.rebuilt_tokens_used, status.rebuilt_tokens_wasted) == (0, 100)


def test_nothing_is_rebuilt_where_nothing_can_be_kept(drive):
    driver = drive(checkpoint_mb=0)
    reply, prefix = turn(driver)
    driver.engine.prefetch(reply.ticket, prefix, ())
    assert driver.idle_status().rebuilt_tokens == 0


def test_a_failed_rebuild_costs_only_time(drive, architecture, monkeypatch):
    driver = drive(architecture, prefill_chunk=16)
    reply, prefix = turn(driver)
    after_chunks(monkeypatch, 2, lambda: 1 / 0)
    driver.engine.prefetch(reply.ticket, prefix, ())
    assert driver.idle_status().rebuilds_queued == 0
    driver.assert_cold(driver.run([*prefix, 9]))


def test_a_rebuild_starts_over_when_no_mark_is_early_enough(drive, architecture):
    driver = drive(architecture)
    turn, prefix = driver.run(text(50)), text(10) + text(20, 1)
    driver.engine.prefetch(turn.ticket, prefix, ())
    assert driver.idle_status().healthy
    reply = driver.run([*prefix, 9])
    assert reply.resume.cached == 30
    driver.assert_cold(reply)


def test_a_failure_to_resume_a_rebuild_does_not_stop_the_engine(drive, monkeypatch):
    driver = drive()
    reply, prefix = turn(driver)
    with monkeypatch.context() as patch:
        patch.setattr(driver.loop.cache._store, "take", lambda *args: 1 / 0)
        driver.engine.prefetch(reply.ticket, prefix, ())
        assert driver.idle_status().healthy
    driver.assert_cold(driver.run([*prefix, 9]))
