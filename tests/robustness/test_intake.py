"""Work before the model: its joint limit on memory, its threads, and its end with its client."""

import gc
import json
import socket
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import httpx2
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ds4.cancellation import AbandonedError, cancellable
from ds4.chat.prompt.template import Template
from ds4.chat.tokenizer import Tokenizer
from ds4.server.http import intake, limits
from ds4.server.http.body import parse_body
from ds4.server.http.upload import BodySize
from tests.server.deployment import BODIES, HELLO, assert_refused, deploy, held, wait_until
from tests.support.serving import serving

CHAT, COMPLETIONS, RESPONSES, MESSAGES, *_ = BODIES
MIB = 2**20
IDLE = {"uploading": 0, "waiting": 0, "preparing": 0, "held_bytes": 0}


@pytest.fixture(scope="module")
def deployment(tiny_model):
    with deploy(tiny_model(), context=1024) as deployment:
        yield deployment


@pytest.fixture
def served(deployment):
    """Every test must give back all that its requests held."""
    yield deployment
    wait_until(lambda: status(deployment) == IDLE)


def status(deployment):
    return deployment.http.get("/health").json()["intake"]


def padded(size, path=CHAT, **fields):
    return json.dumps(BODIES[path] | {"padding": "x" * size} | fields).encode()


@contextmanager
def upload(url, data, *, missing=0, path=CHAT):
    url = httpx2.URL(url)
    head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(data) + missing}"
    with socket.create_connection((url.host, url.port)) as connection:
        connection.sendall(f"{head}\r\n\r\n".encode() + data)
        yield connection


@contextmanager
def heavy_parsing_held():
    """Yields the sizes of the heavy bodies whose parsing has begun."""
    begun, released = [], threading.Event()

    def parse_held(data):
        if len(data) > limits.HEAVY_BYTES:
            begun.append(len(data))
            released.wait()
        return parse_body(data)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(intake, "parse_body", parse_held)
        try:
            yield begun
        finally:
            released.set()


def count(value):
    """All values and keys, as the limit counts them, and the strings and containers among them."""
    if not isinstance(value, list | dict):
        return 1, isinstance(value, str)
    inner = [count(each) for each in (value if isinstance(value, list) else sum(value.items(), ()))]
    return 1 + (sum(each[0] for each in inner) or 1), 1 + sum(each[1] for each in inner)


_TEXTS = st.text('\\"[{,:aé', max_size=6)
_VALUES = st.recursive(
    st.none() | st.integers() | _TEXTS,
    lambda v: st.lists(v) | st.dictionaries(_TEXTS, v),
    max_leaves=12,
)


@given(_VALUES, st.integers(1, 9))
def test_values_are_counted_however_the_body_is_cut(value, chunk_bytes):
    data, size = json.dumps(value, ensure_ascii=False).encode(), BodySize()
    for start in range(0, len(data), chunk_bytes):
        size.add(data[start : start + chunk_bytes])
    assert (size.values, size.structures) == count(value)


@pytest.mark.parametrize("item", [1000, 0.5, "word", [], {"type": "text", "text": "Hi"}])
def test_a_weight_is_near_the_memory_of_the_parsed_body(item):
    data, size = json.dumps({"items": [item] * 5000}).encode(), BodySize()
    size.add(data)
    tracemalloc.start()
    parsed = parse_body(bytearray(data))
    used, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert len(parsed["items"]) == 5000
    assert 0.9 * used < size.weight_bytes < 3 * used


def test_the_heaviest_body_fits_an_idle_server():
    size = BodySize()
    size.add(b"[" + b'"",' * (limits.MAX_STRUCTURES - 1))
    size.add(b"1," * (limits.MAX_VALUES - size.values))
    size.add(b" " * (limits.MAX_BODY_BYTES - size.bytes))
    assert size.weight_bytes <= limits.MAX_HELD_BYTES - limits.KEPT_FOR_LIGHT_BYTES


def test_too_many_strings_are_refused_before_they_are_parsed(served, monkeypatch):
    monkeypatch.setattr(intake, "parse_body", None)
    response = served.send(CHAT, extra=[""] * limits.MAX_STRUCTURES)
    assert "500000 JSON strings, arrays and objects" in assert_refused(response, 413)


def test_of_sixteen_large_bodies_four_are_held_and_one_is_parsed(served):
    data, before = padded(28 * MIB), served.metrics().get("ds4_http_errors_total:429", 0)
    with heavy_parsing_held() as begun, ExitStack() as clients:
        for _ in range(4):
            clients.enter_context(upload(served.url, data))
        wait_until(lambda: status(served)["waiting"] == 3)
        for path in [*BODIES] * 2:
            with upload(served.url, b"{", missing=len(data), path=path) as refused:
                assert refused.recv(12) == b"HTTP/1.1 429"
        response = served.http.post(MESSAGES, content=iter([data]))  # It declares no length.
        assert "128 MiB" in assert_refused(response, 429)
        now = status(served)
        assert (now["preparing"], len(begun), now["held_bytes"] // MIB) == (1, 1, 4 * 28)
        assert served.metrics()["ds4_http_errors_total:429"] - before == 13
        assert served.metrics()["ds4_intake_waiting"] == 3

        # Neither a greeting nor an agent's turn waits for them.
        for size in (0, MIB):
            assert served.http.post(CHAT, content=padded(size)).status_code == 200

        # Those that wait are dropped with their clients. The one in the parser still has memory.
        clients.close()
        wait_until(lambda: status(served)["waiting"] == 0)
        assert status(served)["held_bytes"] // MIB == 28
    assert len(begun) == 1


def test_light_requests_have_memory_that_heavy_ones_cannot_take(served, monkeypatch):
    monkeypatch.setattr(limits, "MAX_HELD_BYTES", limits.KEPT_FOR_LIGHT_BYTES + 6 * MIB)
    with held(served) as (reached, _), upload(served.url, padded(5 * MIB)):
        reached.wait()
        assert_refused(served.http.post(CHAT, content=padded(5 * MIB)), 429)
        counted = served.http.post(f"{MESSAGES}/count_tokens", content=padded(3 * MIB))
        assert counted.status_code == 200


def test_a_slow_upload_holds_only_what_it_has_sent(served):
    with ExitStack() as clients:
        for _ in range(16):
            clients.enter_context(upload(served.url, b'{"a": "xx', missing=28 * MIB))
        wait_until(lambda: status(served)["uploading"] == 16)
        assert status(served)["held_bytes"] < 16 * 1000
        assert served.http.post(CHAT, content=padded(5 * MIB)).status_code == 200


@pytest.mark.parametrize("limit", ["MAX_UPLOAD_SECONDS", "MAX_UPLOAD_PAUSE_SECONDS"])
def test_an_upload_that_takes_too_long_is_ended(served, monkeypatch, limit):
    monkeypatch.setattr(limits, limit, 0.05)
    with upload(served.url, b"{", missing=100) as connection:
        answer = b""
        while not answer.endswith(b"}}"):
            answer += connection.recv(1000)
    assert answer.startswith(b"HTTP/1.1 408")
    assert b"0.05 s" in answer


@pytest.mark.parametrize("path", [CHAT, f"{MESSAGES}/count_tokens", "/tokenize"])
def test_tokenizing_ends_when_the_client_leaves(served, monkeypatch, path):
    pieces, left, encode = [], threading.Event(), Tokenizer.encode

    def encode_held(tokenizer, text):
        if "word" in text:
            pieces.append(text)
            left.wait()
        return encode(tokenizer, text)

    monkeypatch.setattr(Tokenizer, "encode", encode_held)
    text = " ".join(f"{number} {path} word" for number in range(4000))
    body = {"messages": [{"role": "user", "content": text}], "content": text}
    before = served.metrics().get("ds4_http_errors_total:499", 0)
    with upload(served.url, json.dumps(body).encode(), path=path):
        wait_until(lambda: pieces)
        assert status(served)["preparing"] == 1
    wait_until(lambda: served.metrics().get("ds4_http_errors_total:499", 0) > before)
    left.set()
    wait_until(lambda: status(served) == IDLE)
    assert len(pieces) == 1


def test_a_request_submitted_just_after_its_client_left_is_cancelled(served, monkeypatch):
    submitted, left, submit = threading.Event(), threading.Event(), served.service.submit
    closed = []

    class Handle:
        def close(self):
            closed.append(True)

    def submit_late(request, emit):
        submit(request, emit).close()
        submitted.set()
        left.wait()
        return Handle()

    monkeypatch.setattr(served.service, "submit", submit_late)
    before = served.metrics().get("ds4_http_errors_total:499", 0)
    with upload(served.url, padded(0)):
        submitted.wait()
    wait_until(lambda: served.metrics().get("ds4_http_errors_total:499", 0) > before)
    left.set()
    wait_until(lambda: status(served) == IDLE)
    assert closed == [True]


@pytest.mark.parametrize("item", ["{}", "1", "0.5"])
def test_parsing_calls_into_python_for_each_object_and_number(item):
    """Only then can other threads run. A cancelled parse shows it: it never gets to the fault."""
    left = threading.Event()
    left.set()
    with cancellable(left), pytest.raises(AbandonedError):
        parse_body(bytearray(f'{{"a": [{item}, broken'.encode()))


def test_shutdown_answers_those_that_wait_and_prepares_no_more(deployment):
    data = padded(5 * MIB)
    with ThreadPoolExecutor(4) as threads, ExitStack() as server:
        url = server.enter_context(serving(deployment.service))
        with heavy_parsing_held() as begun, httpx2.Client(base_url=url, trust_env=False) as http:
            posts = [threads.submit(http.post, CHAT, content=data, timeout=60) for _ in range(3)]
            wait_until(lambda: http.get("/health").json()["intake"]["waiting"] == 2)
            stopped = threads.submit(server.close)
            for post in posts:
                assert "shutting down" in assert_refused(post.result(), 503)
        stopped.result()
    assert len(begun) == 1


@pytest.mark.parametrize(
    ("path", "fields", "expected"),
    [(CHAT, {}, 200), (CHAT, {"messages": 7}, 400), (RESPONSES, {"temperature": "hot"}, 400)],
)
def test_a_body_is_freed_without_a_collection(served, path, fields, expected):
    data = padded(5 * MIB, path, **fields)
    served.http.post(path, content=data)
    gc.disable()
    tracemalloc.start()
    try:
        assert served.http.post(path, content=data).status_code == expected
        served.settle()
        kept, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
        gc.enable()
    assert kept < 2 * MIB


def test_nothing_is_parsed_or_rendered_on_the_event_loop(served, monkeypatch):
    threads = set()

    def noting(function):
        def noted(*arguments, **options):
            threads.add(threading.current_thread().name.rpartition("_")[0])
            return function(*arguments, **options)

        return noted

    monkeypatch.setattr(intake, "parse_body", noting(parse_body))
    monkeypatch.setattr(Template, "render", noting(Template.render))
    for path in BODIES:
        served.post(path)
    served.settle()
    assert threads - {"ds4-follow-up"} == {"ds4-prepare"}


@pytest.mark.parametrize("size", [11_000_000, 16_000_000])
def test_a_flood_of_spaces_is_refused_after_a_sample(served, monkeypatch, size):
    lengths, encode = [], Tokenizer.encode
    monkeypatch.setattr(
        Tokenizer, "encode", lambda self, text: (lengths.append(len(text)), encode(self, text))[1]
    )
    response = served.send(CHAT, messages=[{"role": "user", "content": "a" + " " * size + "b"}])
    assert "too long" in assert_refused(response, 400)
    assert sum(lengths) < 100_000


def test_a_panic_in_a_library_is_a_500_in_the_apis_shape(served, monkeypatch):
    class PanicException(BaseException):
        pass

    def panic(*_):
        raise PanicException("index out of bounds")

    monkeypatch.setattr(served.service, "submit", panic)
    response = httpx2.post(served.url + CHAT, json={"messages": HELLO}, trust_env=False)
    assert "see the server's log" in assert_refused(response, 500)


def test_every_refusal_is_counted_by_its_status(served):
    before = served.metrics()
    served.send(CHAT, messages=7)
    served.http.get("/nowhere")
    served.http.get(CHAT)
    served.http.get("/health", headers={"origin": "https://example.com"})
    served.post(CHAT)
    grown = {
        name.partition(":")[2]: value - before.get(name, 0)
        for name, value in served.metrics().items()
        if name.startswith("ds4_http_errors_total") and value != before.get(name)
    }
    assert grown == {"400": 1, "403": 1, "404": 1, "405": 1}
