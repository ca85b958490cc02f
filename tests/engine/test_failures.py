import threading

import pytest

from ds4.engine import executor
from ds4.engine.sampling import sampler
from ds4.engine.sampling.sampler import Drawn, draw_for
from ds4.errors import EngineError
from ds4.model.forward.runner import Runner
from tests.support.driving import PATIENCE, text


def test_a_listeners_error_ends_that_request_only(drive, overlap):
    driver = drive()

    def explode(reply):
        if len(reply.tokens) == 3:
            raise ValueError("boom")

    with driver.paused():
        broken, sound = driver.submit(text(9), 9, on_token=explode), driver.submit(text(9, 1), 9)
    driver.wait(broken, sound)
    assert isinstance(broken.error, EngineError)
    assert str(broken.error) == "generation failed: ValueError"
    assert len(sound.tokens) == 9
    driver.assert_cold(sound)


def test_an_error_in_one_requests_sampler_ends_that_request_only(
    drive, architecture, overlap, monkeypatch
):
    def fragile(sequence, position):
        if sequence.seed == 13 and position == 9 + 3:
            raise ValueError("boom")
        return draw_for(sequence, position)

    monkeypatch.setattr(sampler, "draw_for", fragile)
    driver = drive(architecture)
    earlier = driver.run(text(40, 2))
    with driver.paused():
        broken = driver.submit(text(9), 9, seed=13)
        sound = driver.submit(text(9, 1), 9)
    driver.wait(broken, sound)
    assert (str(broken.error), len(broken.tokens)) == ("generation failed: ValueError", 3)
    assert (sound.error, len(sound.tokens)) == (None, 9)
    driver.assert_cold(sound)
    assert driver.run(earlier.prompt).resume.cached == 39


def test_after_an_error_half_way_through_the_model_a_retry_resumes_and_is_right(
    drive, architecture, overlap, monkeypatch
):
    driver = drive(architecture)
    last_layer = driver.loop._executor._runner.model.layers[-1]
    stock, calls = type(last_layer).__call__, []

    def fail_once(layer, *args, **kwargs):
        calls.append(layer is last_layer)
        if calls[-1] and sum(calls) == 6:
            raise RuntimeError("boom")
        return stock(layer, *args, **kwargs)

    monkeypatch.setattr(type(last_layer), "__call__", fail_once)
    broken = driver.submit(text(14), 20)
    driver.wait(broken)
    assert isinstance(broken.error, EngineError)

    retry = driver.run(text(14) + broken.ids + [9, 9], 5)
    assert retry.resume.cached >= 13
    driver.assert_cold(retry)


def test_after_an_error_on_the_device_nothing_is_kept_and_the_next_is_served(
    drive, overlap, monkeypatch
):
    driver = drive()
    with monkeypatch.context() as patch:
        patch.setattr(executor.mx, "async_eval", lambda *arrays: 1 / 0)
        with driver.paused():
            broken = [driver.submit(text(9, seed)) for seed in range(2)]
        driver.wait(*broken)
    assert [type(reply.error) for reply in broken] == [EngineError] * 2
    reply = driver.run(text(9))
    assert reply.resume.cached == 0
    driver.assert_cold(reply)


def test_an_error_in_the_step_left_in_flight_costs_only_the_checkpoints(drive, monkeypatch):
    monkeypatch.setenv("DS4_MAC_SETTINGS", "cpu")
    driver = drive()
    with monkeypatch.context() as patch:

        def stop_and_break(reply):
            if len(reply.tokens) == 3:
                patch.setattr(Drawn, "read", lambda drawn: 1 / 0)
                return True
            return False

        driver.run(text(9), 20, on_token=stop_and_break)
        status = driver.idle_status()
    assert (status.healthy, status.checkpoints) == (True, 0)
    driver.assert_cold(driver.run(text(9)))


def test_a_stuck_step_fails_its_requests_and_shows_in_the_status(drive, monkeypatch):
    driver = drive()
    go, forward = threading.Event(), Runner.forward
    with monkeypatch.context() as patch:
        patch.setattr(driver.engine, "_step_timeout", 0.1)
        patch.setattr(Runner, "forward", lambda *args: go.wait(PATIENCE) and forward(*args))
        stuck = driver.submit(text(9))
        driver.wait(stuck)
        assert "stuck" in str(stuck.error)
        assert not driver.engine.status().healthy
    go.set()
    assert len(driver.run(text(9, 1)).tokens) == 6
    assert driver.idle_status().healthy
    assert (stuck.tokens, stuck.outcome) == ([], None)


def test_cancelling_in_prefill_stops_within_a_step_and_a_retry_gets_further(drive, architecture):
    driver = drive(architecture, prefill_chunk=16)

    def leave(reply):
        if len(reply.progressed) == 3:
            driver.engine.release(reply.ticket)

    with driver.paused():
        first = driver.submit(text(100), on_progress=leave)
    driver.wait(first)
    assert (first.outcome.reason, first.progressed) == ("cancelled", [16, 32, 48])
    retry = driver.run(text(100))
    assert retry.resume.cached == 48
    driver.assert_cold(retry)


def test_cancelling_in_decode_stops_within_a_step_and_keeps_the_reply(drive, architecture, overlap):
    driver = drive(architecture)

    def leave(reply):
        if len(reply.tokens) == 20:
            driver.engine.release(reply.ticket)

    with driver.paused():
        first = driver.submit(text(10), 500, on_token=leave)
    driver.wait(first)
    assert len(first.tokens) == 20
    more = driver.run([*text(10), *first.ids, 7])
    assert more.resume.cached >= 29
    driver.assert_cold(more)


def test_a_waiting_request_can_be_cancelled(drive):
    driver = drive(max_batch=1)
    with driver.paused():
        first, second = driver.submit(text(9)), driver.submit(text(9, 1))
        driver.engine.release(second.ticket)
    driver.wait(first, second)
    assert (second.outcome.reason, second.resume) == ("cancelled", None)


def test_closing_fails_what_is_open_and_refuses_more(drive):
    driver = drive()
    reply = driver.submit(text(9), 10_000)
    driver.close()
    assert isinstance(reply.error, EngineError)
    with pytest.raises(EngineError, match="shut down"):
        driver.submit(text(9))
