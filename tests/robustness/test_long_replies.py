"""A reply's size costs neither many times its bytes in memory, nor one long step of encoding."""

import json
import threading
import tracemalloc

import pytest

from ds4.engine.engine import Engine
from ds4.server import gateway
from ds4.server.http import delivery, wire
from ds4.server.http.wire import JsonArray, encode
from ds4.service.events import Candidate, Finished, Scored
from tests.server.deployment import BODIES, deploy

TOKENS = 1000
TWENTY = {"logprobs": True, "top_logprobs": 20, "think": False}
ASKING = {
    "/v1/chat/completions": TWENTY,
    "/v1/completions": {"logprobs": 20},
    "/v1/responses": {"top_logprobs": 20, "think": False, "store": False},
    "/api/chat": TWENTY,
}


@pytest.fixture(scope="module")
def served(tiny_model):
    with deploy(tiny_model()) as deployment:
        yield deployment


@pytest.fixture
def lengthened(served, monkeypatch):
    """The first token of each reply is reported TOKENS times, as the model would take long."""
    submit = served.service.submit

    def submit_lengthened(request, emit):
        events = []

        def emit_more(event):
            if isinstance(event, Finished):
                start = next(at for at, each in enumerate(events) if isinstance(each, Scored))
                for _ in range(TOKENS):
                    top = tuple(Candidate(n, b" word", -1 / (n + 3)) for n in range(20))
                    emit(Scored(0, events[start].token, top))
                    emit(events[start + 1])
                    while emit.func.__self__.backlog > 2 * gateway.BATCH_EVENTS:
                        threading.Event().wait(0.001)
            events.append(event)
            emit(event)

        return submit(request, emit_more)

    monkeypatch.setattr(served.service, "submit", submit_lengthened)
    return served


@pytest.mark.parametrize("path", ASKING)
def test_log_probabilities_take_little_more_memory_than_their_json(lengthened, path):
    tracemalloc.start()
    try:
        with lengthened.http.stream("POST", path, json=BODIES[path] | ASKING[path]) as response:
            sent_bytes = sum(map(len, response.iter_bytes()))
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert sent_bytes == int(response.headers["content-length"]) > 50 * TOKENS
    assert peak_bytes < sent_bytes + 3_000_000  # As dicts, they took 17 MB.


@pytest.mark.parametrize("path", ASKING)
def test_a_long_reply_is_encoded_in_pieces_and_its_end_off_the_loop(lengthened, monkeypatch, path):
    lengths, writes, threads = [], [], []
    dumps, write, encode_whole = (
        json.dumps,
        delivery.Connection._write_chunk,
        delivery.encode_pieces,
    )

    class Json:
        @staticmethod
        def dumps(value, **options):
            lengths.append(len(text := dumps(value, **options)))
            return text

    def write_noted(connection, data, last):
        writes.append(len(data))
        return write(connection, data, last=last)

    def encode_noted(value):
        threads.append(threading.current_thread().name)
        return encode_whole(value)

    monkeypatch.setattr(wire, "json", Json)
    monkeypatch.setattr(delivery, "_WRITE_BYTES", 10_000)
    monkeypatch.setattr(delivery.Connection, "_write_chunk", write_noted)
    monkeypatch.setattr(delivery, "encode_pieces", encode_noted)
    reply = lengthened.post(path, **ASKING[path])
    assert dumps(reply).count(" word") >= TOKENS
    assert max(lengths) < 6 * TOKENS  # That is the reply's text.
    assert max(writes) == 10_000
    assert [name.startswith("asyncio") for name in threads] == [True]


def test_an_encoded_array_reads_as_a_list():
    items = [{"a": "é\u2028\ud800"}, None, [1.5]]
    value = {"empty": JsonArray(), "nested": [JsonArray([JsonArray(items), 2])], "last": "x"}
    assert encode(value) == encode({"empty": [], "nested": [[items, 2]], "last": "x"})
    assert json.loads(encode(value))["nested"][0][0][0] == {"a": "é\u2028?"}


def test_the_prompts_of_one_completion_take_turns_as_one_request(served, monkeypatch):
    groups, submit = [], Engine.submit
    monkeypatch.setattr(
        Engine,
        "submit",
        lambda engine, request, listener: (
            groups.append(request.group) or submit(engine, request, listener)
        ),
    )
    for _ in range(2):
        served.post("/v1/completions", prompt=["One", "Two", "Three"], n=2, max_tokens=1)
    assert [groups.index(group) for group in groups] == [0] * 6 + [6] * 6
