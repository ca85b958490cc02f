import json

import anthropic
import jsonschema
import pytest

from ds4.chat.conversation import Message, Thinking, ToolCall
from ds4.server.anthropic.body import MessagesBody
from tests.server.deployment import ANSWER, CITY, HELLO, THOUGHT, VERDICT, WEATHER

MESSAGES = "/v1/messages"
TOOLS = [{"name": "get_weather", "input_schema": WEATHER["parameters"]}]
THINK = {"type": "enabled", "budget_tokens": 1024}

both_ways = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


def create(deployment, stream, **fields):
    fields = {"model": "any", "max_tokens": 64, "messages": HELLO, **fields}
    if not stream:
        return deployment.anthropic.messages.create(**fields)
    with deployment.anthropic.messages.stream(**fields) as events:
        return events.get_final_message()


@both_ways
def test_it_thinks_only_when_asked(talker, stream):
    plain = create(talker, stream, output_config={"effort": "high"})
    assert [(block.type, block.text) for block in plain.content] == [("text", ANSWER)]
    assert (plain.stop_reason, plain.usage.output_tokens) == ("end_turn", 5)
    thinking, text = create(talker, stream, thinking={"type": "adaptive"}).content
    assert (thinking.thinking, text.text) == (THOUGHT, ANSWER)
    assert thinking.signature


@both_ways
def test_stop_reasons(talker, stream):
    stopped = create(talker, stream, stop_sequences=[" yo"])
    assert (stopped.stop_reason, stopped.stop_sequence) == ("stop_sequence", " yo")
    assert stopped.content[0].text == "Ahoy matey,"
    assert create(talker, stream, max_tokens=1).stop_reason == "max_tokens"


@both_ways
def test_a_tool_loop_with_thinking(caller, stream):
    messages = [{"role": "user", "content": f"Is it cold? ({stream})"}]
    first = create(caller, stream, messages=messages, tools=TOOLS, thinking=THINK)
    thinking, call = first.content
    assert (first.stop_reason, thinking.thinking) == ("tool_use", THOUGHT)
    assert (call.name, call.input) == ("get_weather", CITY)

    result = {"type": "tool_result", "tool_use_id": call.id, "content": "-3"}
    messages += [first.to_param(), {"role": "user", "content": [result]}]
    second = create(caller, stream, messages=messages, tools=TOOLS, thinking=THINK)
    assert (second.content[0].text, second.stop_reason) == (ANSWER, "end_turn")
    used = first.usage.input_tokens + first.usage.cache_read_input_tokens
    assert second.usage.cache_read_input_tokens >= used + first.usage.output_tokens - 1


def test_blocks_open_grow_and_close_in_order(caller):
    frames = caller.frames(MESSAGES, tools=TOOLS, thinking=THINK)
    steps = [(f.get("delta", {}).get("type", f["type"]), f.get("index")) for f in frames]
    assert list(dict.fromkeys(steps)) == [
        ("message_start", None),
        ("content_block_start", 0),
        ("thinking_delta", 0),
        ("signature_delta", 0),
        ("content_block_stop", 0),
        ("content_block_start", 1),
        ("input_json_delta", 1),
        ("content_block_stop", 1),
        ("message_delta", None),
        ("message_stop", None),
    ]
    assert steps.count(("input_json_delta", 1)) > 1


def test_a_cut_call_still_has_an_object(caller):
    reply = create(caller, False, tools=TOOLS, max_tokens=3)
    assert (reply.stop_reason, reply.content[0].input) == ("max_tokens", {})


def test_a_named_tool_is_called(talker):
    choice = {"type": "tool", "name": "judge", "disable_parallel_tool_use": True}
    tools = [*TOOLS, {"name": "judge", "input_schema": VERDICT}]
    (call,) = create(talker, False, tools=tools, tool_choice=choice, max_tokens=200).content
    assert call.name == "judge"
    jsonschema.validate(call.input, VERDICT)


def test_an_output_format_binds_the_answer(talker):
    config = {"format": {"type": "json_schema", "schema": VERDICT}}
    (block,) = create(talker, False, output_config=config).content
    jsonschema.validate(json.loads(block.text), VERDICT)


def test_a_prefilled_answer_is_continued(talker):
    reply = create(talker, False, messages=[*HELLO, {"role": "assistant", "content": "Ahoy"}])
    assert "Ahoy" + reply.content[0].text == ANSWER


def test_count_tokens_equals_the_usage(talker):
    fields = {"model": "any", "messages": HELLO, "system": "Be brief.", "tools": TOOLS}
    usage = create(talker, False, **fields).usage
    counted = talker.anthropic.messages.count_tokens(**fields).input_tokens
    assert counted == usage.input_tokens + usage.cache_read_input_tokens


def test_claude_codes_varying_parts_do_not_break_the_cache(talker):
    def ask(billing, marker, **extras):
        system = [
            {"type": "text", "text": f"x-anthropic-billing-header: cch={billing};"},
            {"type": "text", "text": "You are an agent.", **marker},
        ]
        return talker.anthropic.beta.messages.create(
            model="any", max_tokens=8, messages=HELLO, system=system, **extras
        ).usage

    first = ask("1a", {"cache_control": {"type": "ephemeral"}})
    second = ask(
        "2bcd",
        {},
        metadata={"user_id": "u"},
        output_config={"effort": "low"},
        context_management={"edits": [{"type": "clear_thinking_20251015"}]},
    )
    total = first.input_tokens + first.cache_read_input_tokens
    assert second.input_tokens + second.cache_read_input_tokens == total
    # A rebuild may have replaced the first prompt's empty think block.
    assert second.input_tokens <= len(talker.model.encode("<think>\n\n</think>\n\n"))


def test_turns_keep_their_order():
    calls = [{"type": "tool_use", "id": name, "name": "f", "input": {"é": 1}} for name in "ab"]
    results = [
        {"type": "tool_result", "tool_use_id": "a", "content": [{"type": "text", "text": "1"}]},
        {"type": "tool_result", "tool_use_id": "b", "content": "no", "is_error": True},
    ]
    turns = [
        *HELLO,
        {"role": "assistant", "content": [{"type": "redacted_thinking", "data": ""}, *calls]},
        {"role": "user", "content": [*results, {"type": "text", "text": "Go on"}]},
        {"role": "system", "content": "9 tokens left"},
    ]
    system = "x-anthropic-billing-header: 1\nBe brief."
    assert MessagesBody.read({"system": system, "messages": turns}).chat(Thinking()).messages == (
        Message("system", "Be brief."),
        Message("user", "Hello"),
        Message("assistant", tool_calls=tuple(ToolCall(name, "f", '{"é":1}') for name in "ab")),
        Message("tool", "1", tool_call_id="a"),
        Message("tool", "Error: no", tool_call_id="b"),
        Message("user", "Go on"),
        Message("system", "9 tokens left"),
    )


@both_ways
def test_the_end_of_the_context_has_a_stop_reason_of_its_own(talker, stream):
    used = talker.anthropic.messages.count_tokens(model="any", messages=HELLO).input_tokens
    messages = [{"role": "user", "content": "Hello" + "x" * (1024 - used - 2)}]
    cut = create(talker, stream, messages=messages)
    assert (cut.stop_reason, cut.usage.output_tokens) == ("model_context_window_exceeded", 2)
    assert create(talker, stream, messages=messages, max_tokens=1).stop_reason == "max_tokens"


def test_the_sdk_reads_the_model_list(talker):
    (model,) = talker.anthropic.models.list()
    assert model == talker.anthropic.models.retrieve(model.id)
    assert (model.display_name, model.max_input_tokens) == (talker.service.info.name, 1023)
    assert model.capabilities.thinking.supported
    assert not model.capabilities.image_input.supported


def test_the_sdk_reads_an_error(talker):
    with pytest.raises(anthropic.BadRequestError, match="max_tokens") as caught:
        create(talker, True, max_tokens=-2)
    assert caught.value.body["error"]["type"] == "invalid_request_error"


def test_the_connection_check_passes(talker):
    assert talker.http.head("/").status_code == 200
