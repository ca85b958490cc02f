import json

import jsonschema
import ollama
import pytest

from ds4.chat.conversation import Message, Thinking, ToolCall
from ds4.server.ollama.body import ChatBody
from ds4.server.ollama.call_ids import CallIds
from tests.server.deployment import ANSWER, CITY, HELLO, THOUGHT, VERDICT, WEATHER, deploy
from tests.support.script import Script

TOOLS = [{"type": "function", "function": WEATHER}]

both_ways = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


def chat(deployment, stream, **fields):
    """The last line, with the whole message in it. The SDK has no accumulator of its own."""
    reply = deployment.ollama.chat("any", **{"messages": HELLO, **fields}, stream=stream)
    *parts, last = lines = list(reply) if stream else [reply]
    assert last.done
    assert not any(part.done for part in parts)
    last.message = ollama.Message(
        role="assistant",
        content="".join(line.message.content for line in lines),
        thinking="".join(line.message.thinking or "" for line in lines),
        tool_calls=[call for line in lines for call in line.message.tool_calls or []],
    )
    last.logprobs = [entry for line in lines for entry in line.logprobs or []]
    return last


@both_ways
def test_thinking_and_answer_are_apart(talker, stream):
    reply = chat(talker, stream)
    assert (reply.message.thinking, reply.message.content) == (THOUGHT, ANSWER)
    assert reply.done_reason == "stop"
    assert reply.total_duration >= reply.prompt_eval_duration + reply.eval_duration - 2 > 0


@both_ways
def test_options_and_logprobs(talker, stream):
    options = {"num_predict": 2, "num_ctx": 4096}
    reply = chat(talker, stream, think=False, options=options, logprobs=True)
    assert (reply.message.content, reply.done_reason) == ("Ahoy matey,", "length")
    assert ([entry.token for entry in reply.logprobs], reply.eval_count) == (["Ahoy", " matey,"], 2)
    options = {"num_predict": -1, "stop": [" yo"]}
    assert chat(talker, stream, options=options).message.content == "Ahoy matey,"


def test_it_streams_lines_by_default_and_counts_the_cache(talker):
    talker.post("/api/chat")
    response = talker.http.post("/api/chat", json={"messages": HELLO})
    assert response.headers["content-type"] == "application/x-ndjson"
    last = json.loads(response.text.splitlines()[-1])
    computed = last["prompt_eval_count"] - last["prompt_eval_cached_count"]
    assert 1 <= computed <= len(talker.model.encode("<think>\n"))


@both_ways
def test_a_tool_loop_with_thinking(caller, stream):
    first = chat(caller, stream, tools=TOOLS, think=True)
    (call,) = first.message.tool_calls
    assert (call.function.name, call.function.arguments) == ("get_weather", CITY)
    assert first.message.thinking == THOUGHT
    result = {"role": "tool", "tool_name": "get_weather", "content": "-3"}
    second = chat(caller, stream, messages=[*HELLO, first.message, result], tools=TOOLS, think=True)
    assert second.message.content == ANSWER


@both_ways
def test_a_cut_call_is_left_out(caller, stream):
    reply = chat(caller, stream, tools=TOOLS, think=False, options={"num_predict": 3})
    assert (reply.done_reason, reply.message.tool_calls) == ("length", [])


def test_a_loop_stays_cached_without_ids_and_with_respelled_arguments(tiny_model):
    with deploy(tiny_model(script=Script(call=("get_weather", {"days": 1.0, **CITY})))) as caller:
        first = chat(caller, False, tools=TOOLS)
        function = first.message.tool_calls[0].function
        function.arguments = {**CITY, "days": 1}
        messages = [*HELLO, first.message, {"role": "tool", "content": "-3"}]
        before = caller.metrics()["ds4_cached_tokens_total"]
        chat(caller, False, messages=messages, tools=TOOLS)
        cached = caller.metrics()["ds4_cached_tokens_total"] - before
    assert cached >= first.prompt_eval_count + first.eval_count - 1


def test_repeats_of_a_call_keep_their_own_ids_within_the_bound():
    def turn(call_id):
        return Message("assistant", tool_calls=(ToolCall(call_id, "f", "{}"),))

    ids, history = CallIds(capacity=2), [Message("user", "Hello")]
    for call_id in "abc":
        ids.remember(history, turn(call_id))
        history += [turn(""), Message("tool", "again")]
    evicted, *kept = (call.id for message in ids.restore(history) for call in message.tool_calls)
    assert (len(evicted), kept) == (9, ["b", "c"])


def test_results_are_paired_with_calls_by_name_then_order():
    calls = [{"function": {"name": name, "arguments": {}}} for name in "fgf"]
    results = [{"role": "tool", "tool_name": name} for name in ("g", None, "f")]
    body = ChatBody.read({"messages": [{"role": "assistant", "tool_calls": calls}, *results]})
    turn, *answers = body.request(Thinking(), CallIds()).chat.messages
    ids = [call.id for call in turn.tool_calls]
    assert len(set(ids)) == 3
    assert [answer.tool_call_id for answer in answers] == [ids[1], ids[0], ids[2]]


def test_a_format_binds_the_answer(talker):
    jsonschema.validate(json.loads(chat(talker, False, format=VERDICT).message.content), VERDICT)


def test_generate_uses_the_template_unless_raw(talker):
    reply = talker.ollama.generate("any", "Knock", system="Be brief.")
    assert (reply.thinking, reply.response) == (THOUGHT, ANSWER)
    lines = talker.ollama.generate("any", "Knock", raw=True, stream=True)
    assert "".join(line.response for line in lines) == "€\u2028\ufffd quoth"


@both_ways
def test_a_context_continues_the_conversation_from_the_cache(talker, stream):
    def generate(prompt, **fields):
        reply = talker.ollama.generate("any", prompt, system="Be brief.", stream=stream, **fields)
        return list(reply)[-1] if stream else reply

    first = generate(f"One {stream}")
    assert talker.model.decode(first.context).endswith(f"{THOUGHT}</think>\n\n{ANSWER}")
    talker.settle()
    before = talker.metrics()["ds4_cached_tokens_total"]
    second = generate("Two", context=first.context)
    assert talker.metrics()["ds4_cached_tokens_total"] - before >= len(first.context)
    assert talker.model.decode(second.context) == talker.model.decode(first.context) + (
        f"<|im_end|>\n<|im_start|>user\nTwo<|im_end|>\n<|im_start|>assistant\n"
        f"<think>\n{THOUGHT}</think>\n\n{ANSWER}"
    )
    assert stream or (second.thinking, second.response) == (THOUGHT, ANSWER)
    for context, cause in (([10**6], "context has token"), ([1] * 2000, "too long")):
        with pytest.raises(ollama.ResponseError, match=cause):
            generate("Two", context=context)
    assert "context" not in talker.post("/api/generate", raw=True)


def test_an_empty_request_only_loads(talker):
    assert talker.ollama.generate("any").done_reason == "load"
    assert talker.ollama.chat("any").done_reason == "load"


def test_the_model_is_listed_and_shown(talker):
    info = talker.service.info
    (listed,), (running,) = talker.ollama.list().models, talker.ollama.ps().models
    assert (listed.model, listed.size) == (info.name, info.weight_bytes)
    assert (running.digest, running.context_length) == (listed.digest, 1024)
    shown = talker.ollama.show(listed.model)
    assert shown.capabilities == ["completion", "tools", "thinking"]
    assert shown.modelinfo[f"{shown.modelinfo['general.architecture']}.context_length"] == 1024
    version = talker.http.get("/api/version").json()["version"]
    assert tuple(map(int, version.split("."))) >= (0, 6, 4)


def test_the_sdk_reads_an_error(talker):
    with pytest.raises(ollama.ResponseError, match=r"^options\.top_p: .*400"):
        chat(talker, True, options={"top_p": 7})
