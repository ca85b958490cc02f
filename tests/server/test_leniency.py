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
@pytest.mark.parametrize("prefix", ["", "/v1/v1"])
def test_a_path_may_lack_or_repeat_its_version(talker, path, prefix):
    odd = prefix + path.removeprefix("/v1")
    assert ANSWER in talker.http.post(odd, json=BODIES[path]).text
    assert error_of(path, talker.http.post(odd, content=b"[]"))
    assert talker.http.get(f"{prefix}/models").json()["object"] == "list"


def test_ollamas_roles_have_any_case_and_its_old_samplers_are_ignored(talker):
    messages = [{"role": "System", "content": "Be brief."}, {"role": "User", "content": "Hello"}]
    options = {"typical_p": 0.7, "tfs_z": 0.9, "mirostat": 1}
    reply = talker.post(OLLAMA_CHAT, messages=messages, options=options)
    assert reply["message"]["content"] == ANSWER
