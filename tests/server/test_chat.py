import json

import jsonschema
import openai
import pytest

from tests.server.deployment import ANSWER, CITY, HELLO, THOUGHT, VERDICT, WEATHER, deploy
from tests.support.script import Script

CHAT = "/v1/chat/completions"
TOOLS = [{"type": "function", "function": WEATHER}]


def complete(deployment, stream, **fields):
    """The reply as the SDK reads it, whole or through its accumulator."""
    fields = {"model": "any", "messages": HELLO, **fields}
    if not stream:
        return deployment.openai.chat.completions.create(**fields)
    state = openai.lib.streaming.chat.ChatCompletionStreamState()
    options = {"stream": True, "stream_options": {"include_usage": True}}
    for chunk in deployment.openai.chat.completions.create(**fields, **options):
        state.handle_chunk(chunk)
    return state.current_completion_snapshot


both_ways = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


@both_ways
def test_reasoning_and_answer_are_apart(talker, stream):
    reply = complete(talker, stream)
    (choice,) = reply.choices
    assert (choice.message.reasoning_content, choice.message.content) == (THOUGHT, ANSWER)
    assert (choice.message.role, choice.finish_reason) == ("assistant", "stop")
    assert reply.model == talker.service.info.name
    usage = reply.usage
    assert usage.total_tokens == usage.prompt_tokens + usage.completion_tokens
    assert usage.completion_tokens == len(talker.model.encode(f"{THOUGHT}</think>\n\n{ANSWER}")) + 1
    assert 4 <= usage.completion_tokens_details.reasoning_tokens <= 6


def test_a_stream_ends_with_timings_usage_and_done(talker):
    response = talker.send(CHAT, stream=True, stream_options={"include_usage": True})
    assert response.headers["content-type"].startswith("text/event-stream")
    *events, done, rest = response.text.split("\n\n")
    assert (done, rest) == ("data: [DONE]", "")
    *_, finish, usage = chunks = [json.loads(event.removeprefix("data: ")) for event in events]
    assert len({chunk["id"] for chunk in chunks}) == 1
    assert finish["choices"][0]["finish_reason"] == "stop"
    assert usage["choices"] == []
    assert usage["timings"] == finish["timings"]


def test_a_stream_has_no_empty_choices_unless_asked(talker):
    chunks = talker.frames(CHAT)
    assert all(len(chunk["choices"]) == 1 for chunk in chunks)
    assert chunks[-1]["timings"]["predicted_n"] > 0


def test_timings_and_usage_count_the_cache(talker):
    messages = [{"role": "user", "content": "A prompt that is sent two times. " * 4}]
    first, second = (talker.post(CHAT, messages=messages) for _ in range(2))
    assert first["timings"]["cache_n"] < 30 < 130 < second["timings"]["cache_n"]
    timings, usage = second["timings"], second["usage"]
    assert timings["cache_n"] == usage["prompt_tokens_details"]["cached_tokens"]
    assert timings["cache_n"] + timings["prompt_n"] == usage["prompt_tokens"]
    assert timings["predicted_n"] == usage["completion_tokens"]
    rate = (timings["predicted_n"] - 1) / timings["predicted_ms"] * 1000
    assert timings["predicted_per_second"] == pytest.approx(rate)
    rate = timings["prompt_n"] / timings["prompt_ms"] * 1000
    assert timings["prompt_per_second"] == pytest.approx(rate)


@pytest.mark.parametrize(
    "switch",
    [
        {"enable_thinking": False},
        {"reasoning_effort": "none"},
        {"model": "deepseek-chat"},
        {"chat_template_kwargs": {"enable_thinking": False}},
    ],
)
def test_thinking_turns_off(talker, switch):
    message = talker.post(CHAT, **switch)["choices"][0]["message"]
    assert message == {"role": "assistant", "content": ANSWER}


@pytest.mark.parametrize(
    "limit", [{"max_tokens": 2}, {"max_completion_tokens": 2, "max_tokens": 9}]
)
def test_limits(talker, limit):
    (choice,) = talker.post(CHAT, think=False, **limit)["choices"]
    assert (choice["message"]["content"], choice["finish_reason"]) == ("Ahoy matey,", "length")


@both_ways
@pytest.mark.parametrize("stop", ["ey, y", ["", "never", "ey, y", "pondering"]])
def test_stop_strings_cut_the_answer(talker, stream, stop):
    (choice,) = complete(talker, stream, stop=stop).choices
    assert (choice.message.content, choice.finish_reason) == ("Ahoy mat", "stop")


@both_ways
def test_choices_share_one_prompt(talker, stream):
    one, three = complete(talker, stream), complete(talker, stream, n=3)
    assert [(c.index, c.message.content) for c in three.choices] == [(i, ANSWER) for i in range(3)]
    assert three.usage.prompt_tokens == one.usage.prompt_tokens
    assert three.usage.completion_tokens == 3 * one.usage.completion_tokens


@both_ways
def test_logprobs_spell_the_answer(talker, stream):
    reply = complete(talker, stream, logprobs=True, top_logprobs=3, reasoning_effort="none")
    entries = reply.choices[0].logprobs.content
    assert b"".join(bytes(entry.bytes) for entry in entries).decode() == ANSWER
    for entry in entries:
        best, second, third = entry.top_logprobs
        assert (best.token, best.logprob) == (entry.token, entry.logprob)
        assert 0 > best.logprob > second.logprob >= third.logprob


def test_a_last_assistant_message_is_continued(talker):
    messages = [*HELLO, {"role": "assistant", "content": "Ahoy matey,"}]
    for fields, expected in [
        ({}, " yo-ho landlubber!"),
        ({"continue_final_message": False}, ANSWER),
    ]:
        reply = talker.post(CHAT, messages=messages, think=False, **fields)
        assert reply["choices"][0]["message"]["content"] == expected


@both_ways
def test_a_tool_loop_with_thinking(caller, stream):
    messages = [{"role": "user", "content": f"Is it cold? ({stream})"}]
    first = complete(caller, stream, messages=messages, tools=TOOLS)
    (choice,) = first.choices
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.reasoning_content) == ("tool_calls", THOUGHT)
    assert (call.function.name, json.loads(call.function.arguments)) == ("get_weather", CITY)

    messages += [choice.message, {"role": "tool", "tool_call_id": call.id, "content": "-3"}]
    second = complete(caller, stream, messages=messages, tools=TOOLS)
    assert (second.choices[0].message.content, second.choices[0].finish_reason) == (ANSWER, "stop")
    assert second.usage.prompt_tokens_details.cached_tokens >= first.usage.total_tokens - 1


def test_the_stream_helper_folds_a_call(caller):
    with caller.openai.chat.completions.stream(model="any", messages=HELLO, tools=TOOLS) as stream:
        (call,) = stream.get_final_completion().choices[0].message.tool_calls
    assert json.loads(call.function.arguments) == CITY


def test_a_call_cut_by_the_limit_is_accepted_as_history(caller):
    (choice,) = caller.post(CHAT, tools=TOOLS, think=False, max_tokens=3)["choices"]
    (call,) = choice["message"]["tool_calls"]
    assert choice["finish_reason"] == "length"
    result = {"role": "tool", "tool_call_id": call["id"], "content": "bad arguments"}
    reply = caller.post(CHAT, tools=TOOLS, messages=[*HELLO, choice["message"], result])
    assert reply["choices"][0]["message"]["content"] == ANSWER


def test_tool_choice_none_yields_no_call(caller):
    reply = caller.post(CHAT, tools=TOOLS, tool_choice="none", max_tokens=20)
    assert "tool_calls" not in reply["choices"][0]["message"]


@pytest.mark.parametrize(
    "choice",
    [
        {"type": "function", "function": {"name": "judge"}},
        {
            "type": "allowed_tools",
            "allowed_tools": {"mode": "required", "tools": [{"function": {"name": "judge"}}]},
        },
    ],
)
def test_a_forced_tool_is_called(caller, choice):
    tools = [*TOOLS, {"type": "function", "function": {"name": "judge", "parameters": VERDICT}}]
    reply = caller.post(CHAT, tools=tools, tool_choice=choice, parallel_tool_calls=False)
    (call,) = reply["choices"][0]["message"]["tool_calls"]
    assert call["function"]["name"] == "judge"
    jsonschema.validate(json.loads(call["function"]["arguments"]), VERDICT)


@both_ways
def test_a_schema_binds_the_answer_and_not_the_reasoning(talker, stream):
    wanted = {"type": "json_schema", "json_schema": {"name": "verdict", "schema": VERDICT}}
    message = complete(talker, stream, response_format=wanted).choices[0].message
    assert message.reasoning_content == THOUGHT
    jsonschema.validate(json.loads(message.content), VERDICT)


def test_json_object_starts_an_object(talker):
    reply = talker.post(CHAT, response_format={"type": "json_object"}, think=False, max_tokens=4)
    assert reply["choices"][0]["message"]["content"].lstrip().startswith("{")


def test_a_custom_tool_gets_its_raw_input_and_its_result_resumes_from_the_cache(tiny_model):
    text = 'print("ø")\n'
    tools = [{"type": "custom", "custom": {"name": "run"}}]
    with deploy(tiny_model(script=Script(call=("run", {"input": text})))) as server:
        create = server.openai.chat.completions.create
        first = create(model="any", messages=HELLO, tools=tools)
        [call] = first.choices[0].message.tool_calls
        assert (call.type, call.custom.name, call.custom.input) == ("custom", "run", text)
        result = {"role": "tool", "tool_call_id": call.id, "content": "ø"}
        messages = [*HELLO, first.choices[0].message, result]
        second = create(model="any", messages=messages, tools=tools)
        assert second.choices[0].message.content == ANSWER
        assert second.usage.prompt_tokens_details.cached_tokens >= first.usage.total_tokens - 1
        choices = [frame["choices"][0] for frame in server.frames(CHAT, tools=tools, n=2)]
    for index in range(2):
        deltas = [choice["delta"] for choice in choices if choice["index"] == index]
        pieces = [call["custom"] for delta in deltas for call in delta.get("tool_calls", ())]
        assert pieces == [{"name": "run", "input": ""}, {"input": text}]


def test_a_custom_tool_can_be_forced_and_held_to_a_grammar(talker):
    form = {"type": "grammar", "grammar": {"syntax": "regex", "definition": "[xy]{3}"}}
    named = {"type": "custom", "custom": {"name": "code"}}
    tools = [{"type": "custom", "custom": {"name": "code", "format": form}}]
    allowed = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [named]}}
    for choice in (named, allowed):
        reply = talker.post(CHAT, tools=tools, tool_choice=choice)
        text = reply["choices"][0]["message"]["tool_calls"][0]["custom"]["input"]
        assert (len(text), text.strip("xy")) == (3, "")
