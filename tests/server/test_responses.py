import json
import re
from functools import partial
from typing import get_args, get_type_hints

import jsonschema
import openai
import pytest
from openai.types.responses import ToolParam

from ds4.chat.conversation import Message, Thinking, ToolCall
from ds4.errors import RequestError
from ds4.server.responses.body import ResponsesBody
from ds4.server.responses.items import read_item
from ds4.server.responses.store import ResponseStore
from tests.server.deployment import ANSWER, CITY, HELLO, THOUGHT, VERDICT, WEATHER, deploy
from tests.support.script import Script

RESPONSES = "/v1/responses"
TOOLS = [{"type": "function", **WEATHER}]
PATCH = '  *** Begin "Patch"\n'

both_ways = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


def create(deployment, stream, **fields):
    fields = {"model": "any", "input": "Hello", **fields}
    if not stream:
        return deployment.openai.responses.create(**fields)
    with deployment.openai.responses.stream(**fields) as events:
        return events.get_final_response()


@both_ways
def test_reasoning_and_answer_are_items(talker, stream):
    response = create(talker, stream, metadata={"run": "7"})
    assert (response.status, response.output_text) == ("completed", ANSWER)
    assert response.output[0].content[0].text == THOUGHT
    assert response.usage.output_tokens_details.reasoning_tokens >= 4
    assert response.metadata == {"run": "7"}


@both_ways
def test_a_summary_is_the_reasoning(talker, stream):
    response = create(talker, stream, reasoning={"summary": "auto"})
    assert response.output[0].summary[0].text == THOUGHT


def test_events_are_numbered_and_add_up_to_the_response(talker):
    events = talker.frames(RESPONSES)
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    assert [event["type"] for event in events[:2]] == ["response.created", "response.in_progress"]
    assert events[0]["response"]["output"] == []
    done = [event["item"] for event in events if event["type"] == "response.output_item.done"]
    assert (events[-1]["type"], events[-1]["response"]["output"]) == ("response.completed", done)
    for kind, item, text in zip(("reasoning", "output"), done, (THOUGHT, ANSWER), strict=True):
        deltas = [event for event in events if event["type"] == f"response.{kind}_text.delta"]
        assert "".join(event["delta"] for event in deltas) == text
        assert {event["item_id"] for event in deltas} == {item["id"]}


def test_a_limit_makes_it_incomplete(talker):
    *_, last = talker.openai.responses.create(input="Hello", max_output_tokens=2, stream=True)
    assert (last.type, last.response.output[0].status) == ("response.incomplete", "incomplete")
    assert last.response.incomplete_details.reason == "max_output_tokens"


@both_ways
@pytest.mark.parametrize("history", ["sent", "stored", "referenced"])
def test_a_tool_loop_with_thinking(caller, stream, history):
    question = {"role": "user", "content": f"Is it cold? ({stream}, {history})"}
    first = create(caller, stream, input=[question], tools=TOOLS, store=history != "sent")
    reasoning, call = first.output
    assert reasoning.content[0].text == THOUGHT
    assert (call.name, json.loads(call.arguments)) == ("get_weather", CITY)

    result = {"type": "function_call_output", "call_id": call.call_id, "output": "-3"}
    references = [{"type": "item_reference", "id": item.id} for item in first.output]
    fields = {
        "sent": {"input": [question, *first.output, result]},
        "stored": {"input": [result], "previous_response_id": first.id},
        "referenced": {"input": [question, *references, result]},
    }
    second = create(caller, stream, tools=TOOLS, **fields[history])
    assert second.output_text == ANSWER
    assert second.usage.input_tokens_details.cached_tokens >= first.usage.total_tokens - 1


def test_only_stored_responses_can_be_continued_and_without_their_instructions(talker):
    unstored = talker.post(RESPONSES, store=False)
    assert talker.send(RESPONSES, previous_response_id=unstored["id"]).status_code == 400
    firsts = [talker.post(RESPONSES, instructions=text) for text in (None, "Be brief.")]
    seconds = [talker.post(RESPONSES, previous_response_id=first["id"]) for first in firsts]
    plain, instructed = (second["usage"]["input_tokens"] for second in seconds)
    assert plain == instructed > firsts[0]["usage"]["input_tokens"]


def test_every_type_of_tool_in_the_sdk_is_accepted(talker):
    fields = [get_type_hints(shape)["type"] for shape in get_args(ToolParam)]
    types = [name for field in fields for name in get_args(field)]
    assert "computer" in types
    for name in types:
        body = {"input": "Hello", "tools": [{"type": name, "name": "f"}]}
        assert talker.http.post(f"{RESPONSES}/input_tokens", json=body).is_success, name


def test_a_custom_tool_in_a_namespace_beside_a_hosted_one(tiny_model):
    custom = {"type": "custom", "name": "patch", "description": "Edit files."}
    namespace = {"type": "namespace", "name": "files", "description": "", "tools": [custom]}
    tools = [{"type": "web_search"}, namespace]
    model = tiny_model(script=Script(call=("files__patch", {"input": PATCH})))
    with deploy(model) as patcher:
        first = create(patcher, True, tools=tools)
        call = first.output[-1]
        assert (call.type, call.namespace, call.name) == ("custom_tool_call", "files", "patch")
        assert call.input == PATCH
        output = [{"type": "input_text", "text": "Done"}]
        result = {"type": "custom_tool_call_output", "call_id": call.call_id, "output": output}
        second = create(patcher, True, tools=tools, input=[*HELLO, *first.output, result])
    assert second.output_text == ANSWER
    assert second.usage.input_tokens_details.cached_tokens >= first.usage.total_tokens - 1


def test_a_custom_tools_grammar_binds_its_input(talker):
    grammar = {"type": "grammar", "syntax": "regex", "definition": r'[a-c]{2}\n"\d'}
    tools = [{"type": "custom", "name": "code", "format": grammar}]
    forced = {"type": "custom", "name": "code"}
    call = create(talker, True, tools=tools, tool_choice=forced).output[-1]
    assert re.fullmatch(grammar["definition"], call.input)


def test_a_text_format_binds_the_answer(talker):
    text = {"format": {"type": "json_schema", "name": "verdict", "schema": VERDICT}}
    jsonschema.validate(json.loads(create(talker, False, text=text).output_text), VERDICT)


@both_ways
@pytest.mark.parametrize("effort", ["none", "high"])
def test_logprobs_are_the_answers(talker, stream, effort):
    response = create(talker, stream, top_logprobs=2, reasoning={"effort": effort})
    logprobs = response.output[-1].content[0].logprobs
    assert "".join(entry.token for entry in logprobs) == ANSWER
    assert {len(entry.top_logprobs) for entry in logprobs} == {2}


def test_a_turns_items_become_one_message():
    items = [
        *HELLO,
        {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Hm"}]},
        {"type": "web_search_call", "action": {}},
        {"role": "assistant", "content": [{"type": "output_text", "text": "Wait."}]},
        {"type": "function_call", "call_id": "a", "namespace": "m__", "name": "f", "arguments": ""},
        {"type": "custom_tool_call", "call_id": "b", "name": "g", "input": "raw"},
        {"type": "function_call_output", "call_id": "a", "output": "1"},
        {"role": "developer", "content": "Hurry."},
    ]
    body = ResponsesBody.read({"instructions": "Be brief.", "input": items})
    calls = (ToolCall("a", "m__f", ""), ToolCall("b", "g", '{"input":"raw"}'))
    assert body.request(body.input, Thinking()).chat.messages == (
        Message("system", "Be brief."),
        Message("user", "Hello"),
        Message("assistant", "Wait.", "Hm", calls),
        Message("tool", "1", tool_call_id="a"),
        Message("system", "Hurry."),
    )


@pytest.mark.parametrize("bound", [{"max_responses": 2}, {"max_characters": 25_000}])
@pytest.mark.parametrize("field", ["text", "refusal"])
def test_the_store_drops_what_was_used_longest_ago(bound, field):
    store = ResponseStore(**bound)
    items = [read_item({"role": "assistant", "content": [{"type": field, field: "x" * 10_000}]})]
    for name in "ab":
        store.put({"id": name, "output": []}, items)
    store.resolve("a", [read_item({"type": "item_reference", "id": items[0].id})])
    store.put({"id": "c", "output": []}, items)
    assert store.resolve("a", []) == store.resolve("c", []) == items
    with pytest.raises(RequestError, match="'b' is unknown"):
        store.resolve("b", [])


def test_a_stored_response_is_retrieved_until_it_is_deleted(talker):
    responses = talker.openai.responses
    first = create(talker, False, metadata={"run": "7"})
    second = create(talker, True, previous_response_id=first.id)
    assert responses.retrieve(first.id) == first
    responses.delete(first.id)
    assert responses.retrieve(second.id).output_text == ANSWER
    for gone in (first.id, create(talker, False, store=False).id):
        for ask in (responses.retrieve, responses.delete, responses.input_items.list):
            with pytest.raises(openai.NotFoundError, match=gone):
                ask(gone)


def test_input_items_are_listed_in_pages(talker):
    first = create(talker, False, input=[*HELLO, {"role": "assistant", "content": "Hi"}, *HELLO])
    second = create(talker, False, input="More", previous_response_id=first.id)
    listed = partial(talker.openai.responses.input_items.list, second.id, limit=4)
    assert (len(listed().data), listed().has_more) == (4, True)
    items = list(listed(order="asc"))
    texts = ["Hello", "Hi", "Hello", THOUGHT, ANSWER, "More"]
    assert [item.content[0].text for item in items] == texts
    assert list(listed()) == items[::-1]
    assert items[4].id == first.output[1].id
    for wrong in ({"limit": 0}, {"after": "nothing"}):
        with pytest.raises(openai.BadRequestError, match=next(iter(wrong))):
            listed(**wrong)


def test_input_tokens_equals_the_usage(talker):
    fields = {"input": "More", "tools": TOOLS, "previous_response_id": create(talker, False).id}
    counted = talker.openai.responses.input_tokens.count(**fields).input_tokens
    assert counted == create(talker, False, **fields).usage.input_tokens
