"""Requests that ask for too much."""

import http.client
import json
import re
from contextlib import ExitStack, closing

import httpx2
import pytest

from ds4.chat.tokenizer import Tokenizer
from ds4.server.http import limits
from tests.server.deployment import BODIES, HELLO, WEATHER, assert_refused, deploy, held, wait_until
from tests.support.script import Script

CHAT, COMPLETIONS, RESPONSES, MESSAGES, OLLAMA_CHAT, GENERATE = BODIES
COUNT = f"{MESSAGES}/count_tokens"
LONG_TOKEN = "Loooong" * 150


@pytest.fixture(scope="module")
def talker(tiny_model):
    with deploy(tiny_model(script=Script(chains=((LONG_TOKEN,),))), context=1024) as deployment:
        yield deployment


def unfinished_post(deployment, path, header, data=b""):
    """The answer to a request whose body never ends."""
    url = httpx2.URL(deployment.url)
    with closing(http.client.HTTPConnection(url.host, url.port, timeout=60)) as connection:
        connection.putrequest("POST", path)
        connection.putheader(*header)
        connection.endheaders(data)
        answer = connection.getresponse()
        request = httpx2.Request("POST", url.join(path))
        return httpx2.Response(answer.status, content=answer.read(), request=request)


def asking(path, text):
    field = next(iter(BODIES.get(path, BODIES[MESSAGES])))
    return {field: [{"role": "user", "content": text}] if field == "messages" else text}


@pytest.mark.parametrize("path", BODIES)
def test_a_body_declared_too_large_is_not_waited_for(talker, path):
    response = unfinished_post(talker, path, ("Content-Length", limits.MAX_BODY_BYTES + 1))
    assert "32 MiB" in assert_refused(response, 413)


def test_a_chunked_body_is_refused_before_its_end(talker):
    size = limits.MAX_BODY_BYTES + 1
    chunk = b"%x\r\n" % size + b" " * size
    assert_refused(unfinished_post(talker, CHAT, ("Transfer-Encoding", "chunked"), chunk), 413)


def test_a_body_at_the_limit_is_served_and_a_client_that_sends_more_is_told(talker):
    empty = len(json.dumps(BODIES[CHAT] | {"extra": ""}))
    data = json.dumps(BODIES[CHAT] | {"extra": "x" * (limits.MAX_BODY_BYTES - empty)}).encode()
    assert talker.http.post(CHAT, content=data).status_code == 200
    assert_refused(talker.http.post(CHAT, content=data + b" "), 413)


def test_values_are_counted_outside_strings_only(talker, monkeypatch):
    monkeypatch.setattr(limits, "MAX_VALUES", 1000)
    assert "JSON values" in assert_refused(talker.send(CHAT, extra=[[]] * 1000), 413)
    assert talker.send(CHAT, extra=['\\",[1' * 1000, *range(950)]).status_code == 200


FUNCTION = {"type": "function", **WEATHER}


@pytest.mark.parametrize(
    ("path", "field", "item", "most"),
    [
        *((path, "messages", HELLO[0], 20_000) for path in (CHAT, MESSAGES, COUNT, OLLAMA_CHAT)),
        (RESPONSES, "input", HELLO[0], 20_000),
        (CHAT, "tools", {"function": WEATHER}, 2048),
        (OLLAMA_CHAT, "tools", {"function": WEATHER}, 2048),
        (MESSAGES, "tools", {"name": "a", "input_schema": {}}, 2048),
        (RESPONSES, "tools", FUNCTION, 2048),
        (CHAT, "stop", "a", 256),
        (MESSAGES, "stop_sequences", "a", 256),
    ],
)
def test_a_list_past_its_limit(talker, path, field, item, most):
    message = assert_refused(talker.send(path, **{field: [item] * (most + 1)}), 400)
    assert re.match(f"{field}: .*at most {most} ", message)


def test_limits_count_what_a_request_refers_to(talker):
    group = {"type": "namespace", "name": "n", "tools": [FUNCTION] * 1025}
    assert "at most 2048" in assert_refused(talker.send(RESPONSES, tools=[group] * 2), 400)
    earlier = talker.post(
        RESPONSES, input=[{"id": "big", "role": "user", "content": LONG_TOKEN * 9}]
    )
    assert earlier["status"] == "completed"
    references = [{"type": "item_reference", "id": "big"}] * 4000
    assert "refers to" in assert_refused(talker.send(RESPONSES, input=references), 400)


def test_a_full_queue_is_429_until_there_is_room(talker):
    wide = {"prompt": "Hi", "n": limits.MAX_CHOICES, "stream": True}
    with held(talker), ExitStack() as streams:
        for _ in range(limits.MAX_OPEN_REPLIES // limits.MAX_CHOICES):
            stream = streams.enter_context(talker.http.stream("POST", COMPLETIONS, json=wide))
            assert stream.status_code == 200
        for path in BODIES:
            response = talker.send(path)
            assert "queue" in assert_refused(response, 429)
            assert response.headers["retry-after"].isdecimal()
        assert talker.http.get("/health").status_code == 200
    wait_until(lambda: talker.send(CHAT).status_code == 200)


@pytest.mark.parametrize("path", [*BODIES, COUNT])
def test_a_prompt_far_past_the_context_is_not_tokenized_whole(talker, monkeypatch, path):
    lengths, size = [], 2_000_000
    for name in ("encode", "encode_document"):

        def counted(self, text, encode=getattr(Tokenizer, name)):  # noqa: B008
            lengths.append(len(text))
            return encode(self, text)

        monkeypatch.setattr(Tokenizer, name, counted)
    response = talker.send(path, **asking(path, "x" * size))
    message = assert_refused(response, 400)
    estimate = re.fullmatch(r"prompt is too long: (\d+) tokens > 1023 maximum", message)[1]
    assert int(estimate) == pytest.approx(size, rel=0.05)  # A token is a byte here.
    assert 0 < sum(lengths) < size / 20
    if path in (CHAT, COMPLETIONS, RESPONSES):
        assert response.json()["error"]["code"] == "context_length_exceeded"


def test_a_long_text_of_few_tokens_is_served(talker):
    usage = talker.post(COMPLETIONS, prompt=LONG_TOKEN * 1023)["usage"]
    assert usage["prompt_tokens"] == 1023


def test_text_that_the_template_drops_does_not_count(talker):
    reply = {"role": "assistant", "content": "Hi", "reasoning_content": "x" * 1_000_000}
    assert talker.post(CHAT, messages=[*HELLO, reply, *HELLO])["usage"]["prompt_tokens"] < 100


def test_counting_stays_exact_somewhat_past_the_context(talker):
    short, long = (talker.post(COUNT, **asking(COUNT, "x" * size)) for size in (1, 10_001))
    assert long["input_tokens"] - short["input_tokens"] == 10_000
