"""Histories that end in an assistant's message, and those that outgrow the context."""

import json

import pytest

from tests.server.deployment import ANSWER, BODIES, HELLO, VERDICT, assert_refused

CHAT, _, RESPONSES, MESSAGES, OLLAMA_CHAT, _ = BODIES
FORMAT = {"type": "json_schema", "schema": VERDICT}
JUDGE = {"name": "judge", "parameters": VERDICT, "input_schema": VERDICT}


def ending_in(text):
    return [*HELLO, {"role": "assistant", "content": text}]


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        (CHAT, {"response_format": FORMAT}),
        (CHAT, {"tools": [{"function": JUDGE}], "tool_choice": "required"}),
        (MESSAGES, {"output_config": {"format": FORMAT}}),
        (MESSAGES, {"tools": [JUDGE], "tool_choice": {"type": "any"}}),
        (OLLAMA_CHAT, {"format": VERDICT}),
    ],
)
def test_a_schema_or_a_forced_tool_starts_a_new_turn(talker, path, fields):
    limit = {"max_tokens": 60}
    assert "verdict" in json.dumps(talker.post(path, messages=ending_in("Ahoy"), **fields, **limit))


@pytest.mark.parametrize("path", [CHAT, MESSAGES, OLLAMA_CHAT])
def test_a_prefill_is_continued_unless_the_model_adds_nothing(talker, path):
    continued = json.dumps(talker.post(path, messages=ending_in("Ahoy")))
    assert f'"{ANSWER.removeprefix("Ahoy")}"' in continued
    assert f'"{ANSWER}"' in json.dumps(talker.post(path, messages=ending_in(ANSWER)))
    assert "Ahoy" in json.dumps(talker.frames(path, messages=ending_in(ANSWER)))


@pytest.mark.parametrize(
    ("last", "fields", "reply"),
    [
        ("Ahoy", {"add_generation_prompt": True}, ANSWER),
        ("Ahoy", {"continue_final_message": False}, ANSWER),
        ("Ahoy", {"add_generation_prompt": False}, ANSWER.removeprefix("Ahoy")),
        (ANSWER, {"continue_final_message": True}, ""),
    ],
)
def test_a_client_can_say_which_it_wants(talker, last, fields, reply):
    choice = talker.post(CHAT, messages=ending_in(last), **fields)["choices"][0]
    assert choice["message"]["content"] == reply


@pytest.mark.parametrize(
    ("path", "field", "on", "off"),
    [
        (RESPONSES, "input", {"truncation": "auto"}, {}),
        (OLLAMA_CHAT, "messages", {}, {"truncate": False}),
    ],
)
def test_old_turns_go_in_steps_that_leave_the_cache_useful(talker, path, field, on, off):
    history, hits = [{"role": "system", "content": path}], []
    for turn in range(24):
        history.append({"role": "user", "content": f"{turn:>40}"})
        if turn >= 14:
            before = talker.metrics()["ds4_cached_tokens_total"]
            assert ANSWER in json.dumps(talker.post(path, **{field: history}, **on))
            hits.append(talker.metrics()["ds4_cached_tokens_total"] - before > 200)
        history.append({"role": "assistant", "content": ANSWER})
    assert "too long" in assert_refused(talker.send(path, **{field: history[:-1]}, **off), 400)
    assert sum(hits) >= 7
