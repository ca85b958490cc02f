"""Prompts that are computed while their user types."""

import pytest

from ds4.chat.conversation import Message
from ds4.engine.request import Sampling
from tests.support.asking import ask
from tests.support.driving import text

PASTE = " ".join(f"{number * 7919 % 1000:03}" for number in range(500))
"""2,000 tokens, at one a byte."""


def test_after_a_paste_and_a_pause_little_is_left(serve, tiny_model, architecture):
    model = tiny_model(architecture, script=None)
    service, options = serve(model, kv_disk_space_mb=0), {"max_tokens": 1}
    history = ("Hello", Message("assistant", "Hello to you, and what can I do for you?"))
    for typed in (PASTE, PASTE + " Why"):
        warm = ask(service, *history, typed, max_tokens=0)
    assert warm.computed < 30
    assert warm.finished.usage.completion_tokens == 0
    assert ask(service, *history, PASTE + " Why", **options).computed == 1
    # Each request took the state of the one before, and made no copy.
    service.wait_until_idle()
    assert service.status().checkpoints <= 2


def test_typing_on_after_the_last_warm_request(serve, tiny_model, architecture):
    model = tiny_model(architecture, script=None)
    warmed, cold = (serve(model, kv_disk_space_mb=0) for _ in range(2))
    request = {"max_tokens": 3, "sampling": Sampling(temperature=0)}
    ask(warmed, PASTE[:200] + " Whx", max_tokens=0)
    answer, expected = (ask(each, PASTE[:200] + " Why?", **request) for each in (warmed, cold))
    assert answer.started.cached_tokens >= len(PASTE[:200])
    assert answer.ids == expected.ids
    assert answer.logprobs == pytest.approx(expected.logprobs, abs=1e-3)


def test_the_last_turns_rebuild_leaves_a_warm_prompt_whole(serve, tiny_model, architecture):
    service = serve(tiny_model(architecture), kv_disk_space_mb=0)
    history = ("Hello", Message("assistant", ask(service, "Hello").message.content))
    ask(service, *history, PASTE[:100], max_tokens=0)
    service.wait_until_idle()
    assert ask(service, *history, PASTE[:100], max_tokens=1).computed == 1


def warm(driver, prompt, **options):
    return driver.submit(prompt, 0, warm_tokens=len(prompt) - 16, **options)


def test_a_warm_request_gives_way_and_then_goes_on(drive, steps):
    driver, others = drive(prefill_chunk=64), []

    def interrupt(reply):
        if not others:
            steps.clear()
            others.append(driver.submit(text(10, seed=1), 4))

    background = warm(driver, text(300), on_progress=interrupt)
    driver.wait(background)
    driver.wait(*others)
    assert steps[:4] == [[10], [1], [1], [1]]
    assert background.progressed[-1] == 300
    assert driver.idle_status().forwarded_tokens <= 300 + 14


def test_the_real_request_replaces_it_and_keeps_its_work(drive):
    driver, real = drive(prefill_chunk=64), []
    background = warm(
        driver,
        text(300),
        on_progress=lambda _: real or real.append(driver.submit([*text(290), 5, 6])),
    )
    driver.wait(background)
    driver.wait(*real)
    assert background.outcome.reason == "cancelled"
    assert real[0].resume.cached == background.progressed[-1] < 300
    driver.assert_cold(real[0])


def test_a_later_one_replaces_only_those_that_it_extends(drive):
    driver = drive()
    with driver.paused():
        replies = [warm(driver, prompt) for prompt in (text(100), text(100, seed=1), text(120))]
    driver.wait(*replies)
    assert [reply.outcome.reason for reply in replies] == ["cancelled", "length", "length"]
    assert all(reply.resume for reply in replies)
    assert driver.idle_status().forwarded_tokens == 220


def test_one_that_its_client_drops_stops_at_once(drive):
    driver = drive(prefill_chunk=64)
    with driver.paused():
        dropped = warm(driver, text(300), on_progress=lambda own: driver.engine.release(own.ticket))
    driver.wait(dropped)
    assert driver.idle_status().forwarded_tokens <= 64
