"""Clients that stop reading, or never speak."""

import socket
from contextlib import ExitStack

import httpx2
import pytest

from ds4.server import gateway
from ds4.server.http import protocol
from tests.server.deployment import deploy, held, parse_frames, raw_request, wait_until
from tests.support.script import Script
from tests.support.serving import serving

COMPLETIONS = "/v1/completions"
DROPPED = "ds4_replies_total:disconnected"
# Long, so that few tokens fill the buffers of both sockets.
ANSWER = ("Ahoy" * 8000, "Avast" * 8000)


@pytest.fixture(scope="module")
def wordy(tiny_model):
    model = tiny_model(script=Script(answer=ANSWER, endless=True))
    with deploy(model, keep_alive=0.02) as deployment:
        yield deployment


def text_of(body):
    return "".join(frame["choices"][0]["text"] for frame in parse_frames(body.decode()))


@pytest.mark.parametrize(("limit", "value"), [("MAX_BACKLOG", 20), ("MAX_STALL_SECONDS", 0.1)])
def test_a_client_that_stops_reading_is_dropped(wordy, monkeypatch, caplog, limit, value):
    monkeypatch.setattr(gateway, limit, value)
    before = wordy.metrics().get(DROPPED, 0)
    with raw_request(wordy.url, COMPLETIONS, {"prompt": "Hello", "stream": True}):
        assert wordy.post(COMPLETIONS, max_tokens=2)["choices"][0]["text"] == "".join(ANSWER)
        wait_until(lambda: wordy.metrics().get(DROPPED, 0) > before)
        wordy.service.wait_until_idle()
        assert "stopped reading" in caplog.text


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_is_not_behind_is_never_dropped(wordy, monkeypatch, stream):
    monkeypatch.setattr(gateway, "MAX_BACKLOG", -1)
    monkeypatch.setattr(gateway, "MAX_STALL_SECONDS", -1)
    body = {"prompt": "Hello", "max_tokens": 1, "stream": stream}
    with held(wordy) as (_, released), wordy.http.stream("POST", COMPLETIONS, json=body) as reply:
        chunks = reply.iter_bytes()
        for _ in range(3):
            next(chunks)
        released.set()
        assert text_of(b"".join(chunks)) == ANSWER[0]


def test_silent_connections_make_way_and_busy_ones_stay(wordy, monkeypatch):
    monkeypatch.setattr(protocol, "MAX_CONNECTIONS", 4)
    body = {"prompt": "Hello", "max_tokens": 1, "stream": True}
    with serving(wordy.service) as url, held(wordy) as (_, released), ExitStack() as stack:
        http = stack.enter_context(httpx2.Client(base_url=url, trust_env=False, timeout=60))
        busy = stack.enter_context(http.stream("POST", COMPLETIONS, json=body))
        address = (http.base_url.host, http.base_url.port)
        silent = [stack.enter_context(socket.create_connection(address, 60)) for _ in range(8)]
        assert http.get("/health").status_code == 200
        assert [each.recv(1) for each in silent[:6]] == [b""] * 6
        released.set()
        assert text_of(busy.read()) == ANSWER[0]
