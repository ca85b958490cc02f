"""Bad requests name their field, and odd ones are served."""

import json
import re

import pytest

from tests.server.deployment import ANSWER, BODIES, HELLO, WEATHER, error_of

CHAT, COMPLETIONS, RESPONSES, MESSAGES, OLLAMA_CHAT, GENERATE = BODIES
NAN = float("nan")
UNFIT = {"schema": {"type": "array", "uniqueItems": True}, "strict": True}
NO_SUCH_TOOL = {"type": "function", "function": {"name": "other"}}


def said(*parts):
    return [{"role": "user", "content": list(parts)}]


WRONG = [
    (CHAT, {"messages": None}, "messages"),
    (CHAT, {"messages": []}, "messages"),
    (CHAT, {"messages": ["Hello"]}, "messages[0]"),
    (CHAT, {"messages": [{"role": "robot", "content": ""}]}, "messages[0].role"),
    (CHAT, {"messages": [{"role": "user"}]}, "messages[0].content"),
    (CHAT, {"messages": [{"role": "user", "content": 5}]}, "messages[0].content"),
    (CHAT, {"messages": said({"type": "text"})}, "messages[0].content[0].text"),
    (CHAT, {"messages": said({"type": "image_url"})}, "messages[0].content[0].type"),
    (CHAT, {"messages": said({"type": "txet"}) + HELLO}, "messages[0].content[0].type"),
    (CHAT, {"tools": [{"type": "fnction", "function": WEATHER}]}, "tools[0].type"),
    (CHAT, {"temperature": "0.5"}, "temperature"),
    (CHAT, {"temperature": NAN}, "temperature"),
    (CHAT, {"temperature": -1}, "temperature"),
    (CHAT, {"top_p": 1.5}, "top_p"),
    (CHAT, {"top_k": 1.5}, "top_k"),
    (CHAT, {"min_p": float("inf")}, "min_p"),
    (CHAT, {"repeat_penalty": 0}, "repeat_penalty"),
    (CHAT, {"max_tokens": -2}, "max_tokens"),
    (CHAT, {"max_tokens": True}, "max_tokens"),
    (CHAT, {"max_completion_tokens": -2}, "max_completion_tokens"),
    (CHAT, {"n": 129}, "n"),
    (CHAT, {"seed": 2**64}, "seed"),
    (CHAT, {"stop": ["a", 1]}, "stop[1]"),
    (CHAT, {"stream": "yes"}, "stream"),
    (CHAT, {"logit_bias": {"word": 1}}, "logit_bias"),
    (CHAT, {"logit_bias": {"5": NAN}}, "logit_bias.5"),
    (CHAT, {"logit_bias": {"999999": 1}}, "logit_bias"),
    (CHAT, {"top_logprobs": 2}, "top_logprobs"),
    (CHAT, {"enable_thinking": "no"}, "enable_thinking"),
    (CHAT, {"tools": [{"type": "function", "function": {}}]}, "tools[0].function.name"),
    (CHAT, {"tool_choice": "sometimes"}, "tool_choice.type"),
    (CHAT, {"tool_choice": {"type": "function"}}, "tool_choice.function"),
    (CHAT, {"response_format": {"type": "json_schema"}}, "response_format.json_schema"),
    (CHAT, {"response_format": {"type": "json_schema", "json_schema": UNFIT}}, "response_format"),
    (CHAT, {"tools": [{"function": WEATHER}], "tool_choice": NO_SUCH_TOOL}, "tool_choice"),
    (CHAT, {"modalities": ["text", "audio"]}, "modalities"),
    (CHAT, {"functions": [WEATHER]}, "functions"),
    (CHAT, {"mirostat": 2}, "mirostat"),
    (COMPLETIONS, {"prompt": None}, "prompt"),
    (COMPLETIONS, {"prompt": ""}, "prompt"),
    (COMPLETIONS, {"prompt": []}, "prompt"),
    (COMPLETIONS, {"prompt": [1, "a"]}, "prompt"),
    (COMPLETIONS, {"prompt": [True]}, "prompt"),
    (COMPLETIONS, {"prompt": [-1]}, "prompt"),
    (COMPLETIONS, {"prompt": [[1], [10**30]]}, "prompt"),
    (COMPLETIONS, {"prompt": [10**30], "echo": True}, "prompt"),
    (COMPLETIONS, {"prompt": ["a", "b"], "n": 65}, "prompt"),
    (COMPLETIONS, {"suffix": "end"}, "suffix"),
    (COMPLETIONS, {"best_of": 3}, "best_of"),
    (COMPLETIONS, {"prompt": [1], "suffix": "end"}, "suffix"),
    (CHAT, {"min_tokens": -1}, "min_tokens"),
    (RESPONSES, {"truncation": "middle"}, "truncation"),
    (RESPONSES, {"input": []}, "input"),
    (RESPONSES, {"input": said({"type": "input_image"})}, "input[0].content[0].type"),
    (RESPONSES, {"input": [{"type": "function_call_output", "output": ""}]}, "input[0].call_id"),
    (RESPONSES, {"input": [{"type": "compaction"}]}, "input[0].type"),
    (RESPONSES, {"input": [{"type": "item_reference", "id": "x"}]}, "input[0].id"),
    (RESPONSES, {"previous_response_id": "resp_x"}, "previous_response_id"),
    (RESPONSES, {"text": {"format": {"type": "json_schema"}}}, "text.format.schema"),
    (RESPONSES, {"text": {"format": {"type": "json_schema", **UNFIT}}}, "text.format"),
    (RESPONSES, {"tools": [{"type": "fnction", "name": "f"}]}, "tools[0].type"),
    (RESPONSES, {"tools": [{"type": "shell"}, {"type": "custom", "name": "shell"}]}, "tools"),
    (RESPONSES, {"tool_choice": {"type": "shell"}}, "tool_choice"),
    (RESPONSES, {"background": True}, "background"),
    (MESSAGES, {"max_tokens": -5}, "max_tokens"),
    (MESSAGES, {"messages": said({"type": "image"})}, "messages[0].content[0].type"),
    (MESSAGES, {"tools": [{"type": "web_search_20250305", "name": "s"}]}, "tools[0].type"),
    (MESSAGES, {"tool_choice": {"type": "tool"}}, "tool_choice.name"),
    (OLLAMA_CHAT, {"messages": [{**HELLO[0], "images": ["aGk="]}]}, "messages[0].images"),
    (OLLAMA_CHAT, {"options": {"temperature": "hot"}}, "options.temperature"),
    (OLLAMA_CHAT, {"format": "yaml"}, "format"),
    (GENERATE, {"raw": True, "system": "Be brief."}, "system"),
    (GENERATE, {"context": [1], "raw": True}, "context"),
]


@pytest.mark.parametrize(("path", "fields", "field"), WRONG)
def test_a_wrong_field_is_named(talker, path, fields, field):
    response = talker.http.post(path, content=json.dumps(BODIES[path] | fields))
    assert response.status_code == 400
    message = error_of(path, response)
    if path in (CHAT, COMPLETIONS, RESPONSES):
        assert response.json()["error"]["param"] == field
    else:
        assert message.startswith(f"{field}: ")


@pytest.mark.parametrize("path", BODIES)
@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "not valid JSON"),
        (b'{"a": "\xff"}', "not valid JSON"),
        (b"[]", "must be a JSON object"),
        (b'{"a":' + b"[" * 200 + b"]" * 200 + b"}", "nested"),
        (b"[" * 100_000, "nested"),
    ],
    ids=["empty", "not-utf8", "array", "deep", "deeper"],
)
def test_a_body_that_is_no_object(talker, path, content, cause):
    response = talker.http.post(path, content=content)
    assert response.status_code == 400
    assert cause in error_of(path, response)


@pytest.mark.parametrize("path", BODIES)
@pytest.mark.parametrize("stream", [False, True])
def test_overflow_has_the_wording_that_agents_match(talker, path, stream):
    body = json.dumps(BODIES[path] | {"stream": stream}).replace("Hello", "x" * 2000)
    response = talker.http.post(path, content=body)
    assert response.status_code == 400
    wording = r"prompt is too long: 20\d\d tokens > 102\d maximum"
    assert re.fullmatch(wording, error_of(path, response))
    if path in (CHAT, COMPLETIONS, RESPONSES):
        assert response.json()["error"]["code"] == "context_length_exceeded"


@pytest.mark.parametrize("path", ["/v1/moderations", "/v1/messages/batches", "/api/create"])
def test_an_unknown_route_is_named(talker, path):
    response = talker.http.post(path)
    assert (response.status_code, error_of(path, response)) == (404, f"Not Found: POST {path}")


def test_a_wrong_method_says_which_is_right(talker):
    response = talker.http.get(CHAT)
    assert (response.status_code, response.headers["allow"]) == (405, "POST")


PLAIN = json.dumps(BODIES[CHAT]).encode()
NULLS = ("model", "temperature", "max_tokens", "stop", "n", "tools", "tool_choice", "stream")
ODD = {
    "nulls": {"json": {"messages": [{**HELLO[0], "name": None}], **dict.fromkeys(NULLS)}},
    "unknown fields": {"json": {"messages": [{**HELLO[0], "x": 1}], "y": {"z": []}}},
    "neutral values": {"json": {"messages": HELLO, "mirostat": 0, "modalities": ["text"]}},
    "an empty list of biases": {"json": {"messages": HELLO, "logit_bias": []}},
    "byte order mark": {"content": b"\xef\xbb\xbf" + PLAIN},
    "chunked upload": {"content": [PLAIN[:9], PLAIN[9:]]},
    "curl's content type": {
        "content": PLAIN,
        "headers": {"content-type": "application/x-www-form-urlencoded"},
    },
    "query string": {"content": PLAIN, "params": {"api-version": "1"}},
    "half a surrogate pair": {"content": PLAIN.replace(b"Hello", rb"cut \ud83d")},
    "top_k past the vocabulary": {"json": {"messages": HELLO, "top_k": 10**12}},
    "top_k off": {"json": {"messages": HELLO, "top_k": -1}},
    "max_tokens past the context": {"json": {"messages": HELLO, "max_tokens": 10**30}},
    "a whole number as a float": {"json": {"messages": HELLO, "max_tokens": 100.0}},
    "a model that is not loaded": {"json": {"messages": HELLO, "model": "some/other"}},
}


@pytest.mark.parametrize("options", ODD.values(), ids=ODD)
def test_an_odd_request_is_served(talker, options):
    response = talker.http.post(CHAT, **options)
    assert response.status_code == 200, response.text
    assert response.json()["choices"][0]["message"]["content"] == ANSWER


def test_half_a_surrogate_pair_becomes_a_replacement_character(talker):
    body = rb'{"prompt": "\ud83d\ude00 \ud83d", "echo": true}'
    reply = talker.http.post(COMPLETIONS, content=body).json()
    assert reply["choices"][0]["text"] == f"\U0001f600 \ufffd{ANSWER}"
