"""What later prompts gain from earlier ones. Every resumed reply must equal a cold one."""

import pytest

from ds4.cache import marks as mark_planning
from ds4.tokens import ModelInput
from tests.support.driving import WIDE, text
from tests.support.reference import cold_logprobs


def test_a_prompt_wholly_in_the_cache_computes_one_token(drive, architecture, overlap):
    driver = drive(architecture)
    for limit in (1, 6, 1):
        reply = driver.run(text(50), limit)
        driver.assert_cold(reply)
    assert (reply.resume.cached, reply.resume.source) == (49, "memory")


def test_a_continuation_takes_over_the_entry(drive, architecture, overlap):
    driver = drive(architecture)
    first = driver.run(text(50), 20)
    second = driver.run(first.prompt + first.ids + text(5, 1))
    assert (second.resume.cached, second.resume.diverged) == (69, None)
    assert driver.idle_status().checkpoints == 1
    driver.assert_cold(second)


def test_sharing_only_the_start_of_a_sequence_that_wrapped_its_window(drive, architecture):
    driver = drive(architecture)
    driver.run(text(120), 20)
    other = driver.run(text(10) + text(30, 1))
    assert other.resume.cached == (10 if architecture == "qwen3" else 0)
    assert other.resume.diverged == 10
    driver.assert_cold(other)


def test_an_edit_resumes_from_the_nearest_mark_and_keeps_the_original(drive, architecture):
    driver = drive(architecture)
    original = driver.run(text(120), marks=(20, 60, 100))
    edited = driver.run(text(70) + text(30, 1))
    assert edited.resume.cached == (70 if architecture == "qwen3" else 60)
    driver.assert_cold(edited)
    continued = driver.run([*original.prompt, *original.ids, 9])
    assert continued.resume.cached == 125
    driver.assert_cold(continued)


def test_long_prompts_are_marked_at_a_stride(drive, architecture, monkeypatch):
    monkeypatch.setattr(mark_planning, "_SHORTEST_STRIDE", 32)
    driver = drive(architecture)
    driver.run(text(150))
    edited = driver.run(text(100) + text(9, 1))
    assert edited.resume.cached >= 96
    driver.assert_cold(edited)


def test_a_point_where_prompts_parted_is_marked_for_the_next(drive, architecture):
    driver = drive(architecture)
    replies = [driver.run(text(70) + text(20, seed)) for seed in (1, 2, 3)]
    assert replies[2].resume.cached == 70
    driver.assert_cold(replies[2])


def test_concurrent_requests_prefill_their_common_prefix_once(drive, architecture, overlap):
    driver = drive(architecture, prefill_chunk=48, checkpoint_mb=0)
    with driver.paused():
        replies = [driver.submit(text(150) + text(7, seed), 4) for seed in (1, 2, 3, 4)]
    driver.wait(*replies)
    assert driver.idle_status().forwarded_tokens == 150 + 4 * (7 + 3)
    assert [reply.resume.source for reply in replies] == ["none", *["running"] * 3]
    for reply in replies:
        driver.assert_cold(reply)


def test_followers_go_on_when_their_leader_is_cancelled(drive, architecture):
    driver = drive(architecture, prefill_chunk=16)
    with driver.paused():
        leader = driver.submit(text(100), on_progress=lambda r: driver.engine.release(r.ticket))
        follower = driver.submit(text(100))
    driver.wait(leader, follower)
    assert follower.resume.cached == 16
    driver.assert_cold(follower)


def test_side_requests_do_not_push_out_a_long_chat(drive):
    driver = drive(config=WIDE, checkpoint_mb=3)
    chat = driver.run(text(700))
    for seed in range(1, 13):
        driver.run(text(30, seed), 1)
    status = driver.idle_status()
    assert status.checkpoints == 4
    assert status.checkpoint_bytes <= 3 << 20
    assert driver.run([*chat.prompt, *chat.ids, 9]).resume.cached == 705


def test_a_copy_of_the_chat_with_a_side_question_goes_before_the_chat(drive):
    driver = drive(config=WIDE, checkpoint_mb=1)
    chat = driver.run(text(400))
    driver.run(text(380) + text(90, 1), 1)
    assert driver.idle_status().checkpoints == 1
    assert driver.run([*chat.prompt, *chat.ids, 9]).resume.cached == 405


def test_a_new_chat_takes_root_in_a_store_full_of_long_ones(drive):
    driver = drive(config=WIDE, checkpoint_mb=6)
    for seed in range(1, 7):
        driver.run(text(500, seed), 1)
    driver.run(text(40), 1)
    driver.run(text(20, 9), 1)
    assert driver.run(text(50), 1).resume.cached == 40


def test_an_abandoned_chat_ages_out(drive):
    driver = drive(config=WIDE, checkpoint_mb=2)
    driver.run(text(100), 1)
    for seed in range(1, 20):
        driver.run(text(30, seed), 1)
    assert driver.run(text(100), 1).resume.cached == 0


def test_the_match_is_pinned_before_room_is_made(drive):
    driver = drive(config=WIDE, memory_mb=3, checkpoint_mb=3)
    driver.run(text(40, 1), 1)
    driver.run(text(250), 1)
    assert driver.idle_status().checkpoints == 2
    # The entry that it needs is the cheaper one, and so the first in line for eviction.
    reply = driver.run(text(30, 1) + text(300, 2), 1)
    assert reply.resume.cached == 30
    assert driver.run(text(250), 1).resume.cached == 0
    driver.assert_cold(reply)


def test_the_cache_compares_keys_and_the_model_reads_tokens(drive, architecture, tmp_path):
    def prompt(content):
        return ModelInput(text(60), text(40) + [content] * 10 + text(60)[50:])

    settings = {"kv_disk_dir": tmp_path, "kv_cache_min_tokens": 32}
    driver = drive(architecture, **settings)
    replies = [driver.run(prompt(content), marks=(40,)) for content in (-1, -2, -1)]
    driver.close()
    replies.append(drive(architecture, **settings).run(prompt(-2)))
    assert [reply.resume.cached for reply in replies[:3]] == [0, 40, 59]
    assert (replies[3].resume.source, replies[3].resume.cached >= 40) == ("disk", True)
    for reply in replies:
        driver.assert_cold(reply)


def test_a_request_for_no_tokens_only_fills_the_cache(drive, architecture, overlap):
    driver = drive(architecture)
    for _ in range(2):
        warm = driver.run(text(50), 0)
        assert (warm.outcome.reason, warm.outcome.generated) == ("length", 0)
    reply = driver.run([*text(50), 9])
    assert reply.resume.cached == 50
    driver.assert_cold(reply)


@pytest.mark.parametrize("limit", [0, 3])
def test_a_prompt_is_scored_whole_though_it_is_cached(drive, architecture, overlap, limit):
    driver = drive(architecture)
    driver.run(text(150))
    with driver.paused():
        beside = driver.submit(text(5, 1), 12)
        reply = driver.submit(text(150), limit, prompt_logprobs=2)
    driver.wait(beside, reply)
    assert [token.id for token in reply.scores] == text(150)[1:]
    assert {len(token.top) for token in reply.scores} == {2}
    expected = cold_logprobs(driver.folder, text(1), text(150)[1:])
    assert [token.logprob for token in reply.scores] == pytest.approx(expected, abs=1e-3)
    assert len(reply.ids) == limit
    driver.assert_cold(beside)
    if limit:
        driver.assert_cold(reply)
