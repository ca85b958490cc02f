"""Clients that wait, leave or are let down."""

import json
import threading

import httpx2
import openai
import pytest

from ds4.server.http.delivery import Connection
from ds4.server.http.event_queue import EventQueue
from ds4.service.events import Output, Progress, Started
from ds4.service.turn import Turn
from ds4.settings import Speculation
from tests.server.deployment import (
    BODIES,
    HELLO,
    deploy,
    held,
    parse_frames,
    raw_request,
    wait_until,
)
from tests.support.script import Script
from tests.support.serving import serving

CHAT, COMPLETIONS, RESPONSES, MESSAGES, OLLAMA_CHAT, GENERATE = BODIES
CHUNK = 16
LIMITS = {"max_tokens": 3, "max_output_tokens": 3, "options": {"num_predict": 3}}


@pytest.fixture(scope="module")
def endless(tiny_model):
    model = tiny_model(script=Script(endless=True))
    # Without drafts, a decode step is one token.
    settings = {"prefill_chunk": CHUNK, "speculation": Speculation(types=("none",))}
    with deploy(model, keep_alive=0.02, **settings) as deployment:
        yield deployment


def leave_at(deployment, kind, body):
    """Disconnects while the engine is held. Returns the tokens forwarded after that."""
    deployment.service.wait_until_idle()
    key = "ds4_replies_total:disconnected"
    before = deployment.metrics().get(key, 0)
    with held(deployment, kind, after=3) as (reached, _):
        with raw_request(deployment.url, COMPLETIONS, body):
            reached.wait()
        wait_until(lambda: deployment.metrics().get(key, 0) > before)
        forwarded = deployment.service.status().forwarded_tokens
    deployment.service.wait_until_idle()
    return deployment.service.status().forwarded_tokens - forwarded


@pytest.mark.parametrize("stream", [False, True])
def test_leaving_in_prefill_stops_it_and_keeps_the_progress(endless, stream):
    prompt = str(stream) * 100
    # The status still lacks the step that is held. One more may be in flight on a GPU.
    assert leave_at(endless, Progress, {"prompt": prompt, "stream": stream}) <= 2 * CHUNK
    cached = endless.post(COMPLETIONS, prompt=prompt, max_tokens=1)["timings"]["cache_n"]
    assert 4 <= cached <= 5 * CHUNK


@pytest.mark.parametrize("stream", [False, True])
def test_leaving_in_decode_stops_it(endless, stream):
    assert leave_at(endless, Output, {"prompt": "Hello", "stream": stream}) <= 2


def test_leaving_in_the_upload_is_no_error(endless, caplog):
    with raw_request(endless.url, CHAT, BODIES[CHAT], missing=10):
        endless.post(CHAT, **LIMITS)
    endless.post(CHAT, **LIMITS)
    assert [record for record in caplog.records if record.levelname == "ERROR"] == []


def test_a_refused_prompt_cancels_those_before_it(endless):
    assert endless.send(COMPLETIONS, prompt=["Hello", ""]).status_code == 400
    endless.service.wait_until_idle()
    assert endless.service.status().running == 0


@pytest.mark.parametrize(
    ("path", "sign", "ending"),
    [
        (CHAT, ": keep-alive", "data: [DONE]"),
        (COMPLETIONS, ": keep-alive", "data: [DONE]"),
        (RESPONSES, "event: response.in_progress", "event: response.incomplete"),
        (MESSAGES, "event: ping", "event: message_stop"),
        (OLLAMA_CHAT, '"content":""},"done":false', '"done":true'),
        (GENERATE, '"response":"","done":false', '"done":true'),
    ],
)
def test_a_waiting_stream_gets_headers_and_keep_alives(endless, path, sign, ending):
    body = BODIES[path] | LIMITS | {"stream": True}
    with held(endless) as (_, released), endless.http.stream("POST", path, json=body) as response:
        lines = response.iter_lines()
        for _ in range(3):
            next(line for line in lines if sign in line)
        released.set()
        assert any(ending in line for line in list(lines))


@pytest.mark.parametrize("path", BODIES)
def test_no_frame_comes_before_the_first_token(talker, monkeypatch, path):
    """Benchmarks take the first frame for the end of prefill."""
    written, write = [], Connection.write

    async def recorded(self, data, **options):
        written.append(data)
        await write(self, data, **options)

    monkeypatch.setattr(Connection, "write", recorded)
    body = BODIES[path] | {"stream": True, "echo": path == COMPLETIONS}
    with (
        held(talker, Started) as (reached, released),
        talker.http.stream("POST", path, json=body) as response,
    ):
        reached.wait()
        talker.http.get("/health")  # The loop has relayed Started before it answers this.
        assert written == []
        released.set()
        assert b"Ahoy" in response.read()


def test_a_waiting_whole_reply_is_led_by_newlines(endless):
    body = BODIES[CHAT] | LIMITS
    with held(endless) as (_, released), endless.http.stream("POST", CHAT, json=body) as response:
        chunks = response.iter_bytes()
        lead = next(chunks) + next(chunks)
        released.set()
        assert lead.isspace()
        assert json.loads(lead + b"".join(chunks))["usage"]["completion_tokens"] == 3


def test_a_failure_after_those_newlines_breaks_the_connection(endless):
    with (
        held(endless, then=OSError("boom")) as (_, released),
        endless.http.stream("POST", CHAT, json=BODIES[CHAT]) as response,
    ):
        released.set()
        with pytest.raises(httpx2.RemoteProtocolError):
            response.read()


@pytest.mark.parametrize(
    ("path", "message_of"),
    [
        (CHAT, lambda frame: frame["error"]["message"]),
        (RESPONSES, lambda frame: frame["response"]["error"]["message"]),
        (MESSAGES, lambda frame: frame["type"] == "error" and frame["error"]["message"]),
        (OLLAMA_CHAT, lambda frame: frame["error"]),
    ],
)
def test_a_failure_ends_its_stream_and_the_next_is_served(endless, path, message_of):
    with held(endless, Output, after=1, then=OSError("boom")) as (_, released):
        released.set()
        assert message_of(endless.frames(path)[-1]) == "generation failed: OSError"
    assert endless.send(path, **LIMITS).status_code == 200


def test_the_sdk_raises_on_a_failure(talker):
    for stream, error in [(False, openai.InternalServerError), (True, openai.APIError)]:
        with held(talker, Output, then=OSError("boom")) as (_, released):
            released.set()
            with pytest.raises(error, match="generation failed: OSError"):
                list(talker.openai.chat.completions.create(model="", messages=HELLO, stream=stream))


@pytest.mark.parametrize("stream", [False, True])
def test_cache_work_is_released_only_after_the_last_byte(endless, monkeypatch, stream):
    steps, write, close = [], Connection.write, Turn.close

    async def noted_write(self, data, *, last=False):
        await write(self, data, last=last)
        steps.append("last byte" if last else "more")

    endless.settle()
    monkeypatch.setattr(Connection, "write", noted_write)
    monkeypatch.setattr(Turn, "close", lambda self: (steps.append("closed"), close(self)))
    endless.send(CHAT, stream=stream, **LIMITS)
    endless.settle()
    assert [step for step in steps if step != "more"] == ["last byte", "closed"]


def test_a_whole_reply_wakes_the_loop_once(endless, monkeypatch):
    wakes, wake = [], EventQueue.wake
    monkeypatch.setattr(EventQueue, "wake", lambda self: (wakes.append(self), wake(self)))
    with serving(endless.service, keep_alive=600) as url:
        body = {"prompt": "Hello", "max_tokens": 20}
        httpx2.post(f"{url}/v1/completions", json=body, timeout=120, trust_env=False)
    assert len(wakes) == 1


def test_concurrent_streams_do_not_mix(endless):
    def text(index):
        return "".join(chunk["choices"][0]["text"] for chunk in parse_frames(replies[index].text))

    def ask(index):
        replies[index] = endless.send(COMPLETIONS, stream=True, max_tokens=10 + index)

    replies = {}
    threads = [threading.Thread(target=ask, args=(index,)) for index in range(8)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    pieces = Script().answer * 5
    assert [text(i) for i in range(8)] == ["".join(pieces[: 10 + i]) for i in range(8)]
