"""Requests to every route, and the fields of their replies as lists of facts."""

import json

from tests.server.deployment import CITY, HELLO, WEATHER, parse_frames
from tests.support.script import Script

SCRIPT = Script(call=("get_weather", CITY))
"""With tools the model calls one. Without them, the same tokens are its answer."""

_ENUMERATED = ("object", "role", "status", "finish_reason", "stop_reason", "done_reason", "code")
_JSON_TYPES = {bool: "boolean", int: "number", float: "number", str: "string"}

_TOOLS = [{"type": "function", "function": WEATHER}]
_USAGE = {"stream_options": {"include_usage": True}}
_SCORED = {"logprobs": True, "top_logprobs": 1}
_ANTHROPIC = {"messages": HELLO, "max_tokens": 99}
_ANTHROPIC_TOOL = {"name": WEATHER["name"], "input_schema": WEATHER["parameters"]}
_GENERATING = {
    "/v1/chat/completions": {
        "text": {"messages": HELLO, **_SCORED},
        "call": {"messages": HELLO, "tools": _TOOLS},
        "cut": {"messages": HELLO, "max_tokens": 2},
    },
    "/v1/completions": {"text": {"prompt": "Hello", "logprobs": 1}},
    "/v1/responses": {
        "text": {"input": "Hello"},
        "call": {"input": "Hello", "tools": [{"type": "function", **WEATHER}]},
        "cut": {"input": "Hello", "max_output_tokens": 2},
    },
    "/v1/messages": {
        "text": _ANTHROPIC | {"thinking": {"type": "adaptive"}},
        "call": _ANTHROPIC | {"tools": [_ANTHROPIC_TOOL]},
        "cut": _ANTHROPIC | {"max_tokens": 2},
    },
    "/api/chat": {
        "text": {"messages": HELLO, **_SCORED},
        "call": {"messages": HELLO, "tools": _TOOLS},
    },
    "/api/generate": {"text": {"prompt": "Hello"}},
}


def _exchanges():
    for path, bodies in _GENERATING.items():
        yield f"POST {path} refused", dict.fromkeys(("messages", "prompt", "input"), 1.5)
        for case, body in bodies.items():
            usage = _USAGE if path.endswith("completions") else {}
            yield f"POST {path} {case} whole", body | {"stream": False}
            yield f"POST {path} {case} streamed", body | {"stream": True} | usage
    yield "POST /v1/messages/count_tokens", {"messages": HELLO}
    yield "POST /api/show", {"model": "tiny-qwen3"}
    for path in (
        *("/", "/page/main.js", "/health", "/metrics", "/v1/models", "/v1/models/tiny-qwen3"),
        *("/api/version", "/api/tags", "/api/ps"),
    ):
        yield f"GET {path}", None
        yield f"HEAD {path}", None


EXCHANGES = dict(_exchanges())
"""Each request's body, under a name that starts with its method and path."""


def reply_facts(http, exchange):
    method, path, *_ = exchange.split()
    response = http.request(method, path, json=EXCHANGES[exchange])
    media_type = response.headers["content-type"].partition(";")[0]
    facts = {f"status {response.status_code}", f"media type {media_type}"}
    lines = response.text.splitlines()
    if media_type == "application/json" and lines:
        facts.update(field_facts(json.loads(response.text)))
    elif "streamed" in exchange:
        facts.update(field_facts(parse_frames(response.text)))
        facts.update(line for line in lines if line.startswith(("event:", "data: [")))
    elif path == "/metrics":
        facts.update(line for line in lines if line.startswith("# TYPE ds4"))
    return sorted(facts)


def field_facts(value):
    """The path and type of each field in a JSON value, or its value if clients branch on it."""
    return sorted(set(_walk(value, "")))


def missing(recorded, found):
    """The recorded facts that no longer hold. A field that was null may now have any value."""
    paths = {fact.partition(" is ")[0] for fact in found}
    return sorted(set(recorded) - set(found) - paths)


def _walk(value, path):
    if isinstance(value, dict):
        # A model's entry has gained Anthropic's `type`, which is no part of its fields' paths.
        typed = isinstance(value.get("type"), str) and value["type"] != "model"
        kind = f"<{value['type']}>" if typed else ""
        yield f"{path}{kind} is an object"
        for key, member in value.items():
            yield from _walk(member, f"{path}{kind}.{key}")
    elif isinstance(value, list):
        yield f"{path} is an array"
        for item in value:
            yield from _walk(item, f"{path}[]")
    elif isinstance(value, str) and path.rpartition(".")[2] in _ENUMERATED:
        yield f"{path} is {value!r}"
    elif value is not None:
        yield f"{path} is a {_JSON_TYPES[type(value)]}"
    else:
        yield path
