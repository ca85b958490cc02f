"""Values and paths that clients send out of habit."""

import json

import pytest

from tests.server.deployment import ANSWER, BODIES, error_of

CHAT, COMPLETIONS, RESPONSES, MESSAGES, OLLAMA_CHAT, GENERATE = BODIES
LIMITS = {
    CHAT: "max_tokens",
    COMPLETIONS: "max_tokens",
    RESPONSES: "max_output_tokens",
    MESSAGES: "max_tokens",
}


@pytest.mark.parametrize("path", LIMITS)
def test_a_limit_of_minus_one_is_none(talker, path):
    assert ANSWER in json.dumps(talker.post(path, **{LIMITS[path]: -1}))


@pytest.mark.parametrize("path", LIMITS)
@pytest.mark.parametrize("stream", [False, True])
def test_a_limit_of_zero_only_fills_the_cache(talker, path, stream):
    body = json.loads(json.dumps(BODIES[path]).replace("Hello", f"{stream}{path}" * 5))
    before = talker.metrics()
    response = talker.send(path, **body, **{LIMITS[path]: 0}, stream=stream)
    assert any(word in response.text for word in ('"length"', '"incomplete"', '"max_tokens"'))
    talker.settle()
    warmed = talker.metrics()
    assert warmed["ds4_generated_tokens_total"] == before["ds4_generated_tokens_total"]
    assert ANSWER in json.dumps(talker.post(path, **body))
    after = talker.metrics()
    prompt, cached = (
        after[name] - warmed[name]
        for name in ("ds4_prompt_tokens_total", "ds4_cached_tokens_total")
    )
    assert prompt - cached == 1


@pytest.mark.parametrize("path", BODIES)
def test_min_tokens_holds_the_stop_token_back(talker, path):
    before = talker.metrics()["ds4_generated_tokens_total"]
    limits = {"min_tokens": 20, LIMITS.get(path, "num_predict"): 20}
    talker.post(path, **(limits if path in LIMITS else {"options": limits}))
    assert talker.metrics()["ds4_generated_tokens_total"] - before == 20


@pytest.mark.parametrize("path", LIMITS)
@pytest.mark.parametrize("prefix", ["", "/v1/v1"])
def test_a_path_may_lack_or_repeat_its_version(talker, path, prefix):
    odd = prefix + path.removeprefix("/v1")
    assert ANSWER in talker.http.post(odd, json=BODIES[path]).text
    assert error_of(path, talker.http.post(odd, content=b"[]"))
    assert talker.http.get(f"{prefix}/models").json()["object"] == "list"


# pydantic writes this for set[Literal["a"]], and llguidance cannot enforce uniqueItems.
SET = {"type": "array", "items": {"const": "a"}, "uniqueItems": True, "minItems": 1, "maxItems": 1}
FORMAT = {"type": "json_schema", "name": "set", "schema": SET}


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        (CHAT, {"response_format": {"type": "json_schema", "json_schema": FORMAT}}),
        (RESPONSES, {"text": {"format": FORMAT}}),
        (MESSAGES, {"output_config": {"format": FORMAT}}),
        (OLLAMA_CHAT, {"format": SET}),
        (GENERATE, {"format": SET}),
    ],
)
def test_a_schema_that_is_not_strict_is_enforced_as_far_as_it_can_be(talker, path, fields):
    assert json.dumps('["a"]') in json.dumps(talker.post(path, **fields))


def test_ollamas_roles_have_any_case_and_its_old_samplers_are_ignored(talker):
    messages = [{"role": "System", "content": "Be brief."}, {"role": "User", "content": "Hello"}]
    options = {"typical_p": 0.7, "tfs_z": 0.9, "mirostat": 1}
    reply = talker.post(OLLAMA_CHAT, messages=messages, options=options)
    assert reply["message"]["content"] == ANSWER


def test_fields_that_release_1_ignored_are_still_harmless(talker):
    tool = {"type": "function", "function": {"name": "f"}, "custom": {"examples": []}}
    talker.post("/v1/chat/completions", tools=[tool], keep_alive=True)
    talker.post("/api/chat", keep_alive="1d")


def test_anthropics_built_in_tools_are_refused_as_such(talker):
    response = talker.send("/v1/messages", tools=[{"type": "bash_20250124", "name": "bash"}])
    assert "tools[0].type: the built-in tool 'bash_20250124' is not supported" in response.text
