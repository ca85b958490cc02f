"""Responses' shell, local_shell, apply_patch and tool_search, which the client runs."""

import json

import pytest

from ds4.chat.conversation import Thinking
from ds4.server.responses.body import ResponsesBody
from tests.server.deployment import ANSWER, HELLO, WEATHER, deploy
from tests.support.script import Script

FOUND = {"type": "function", **WEATHER}
EXITED = {"stdout": "a.txt", "stderr": "slow", "outcome": {"type": "exit", "exit_code": 3}}
# For each tool: the model's arguments, the item's field for them, a result, and the result's text.
CASES = {
    "shell": ({"commands": ["ls"]}, "action", {"output": [EXITED]}, "a.txt\nslow\nExit code: 3"),
    "local_shell": ({"command": ["ls", "-l"]}, "action", {"output": "a.txt"}, "a.txt"),
    "apply_patch": (
        {"type": "create_file", "path": "a", "diff": "+b\n"},
        "operation",
        {"status": "failed", "output": "read-only"},
        "failed: read-only",
    ),
    "tool_search": ({"query": "rain"}, "arguments", {"tools": [FOUND]}, "Tools found: get_weather"),
}


def definition(name):
    return {"type": name, "execution": "client"}


@pytest.mark.parametrize("name", CASES)
def test_a_call_and_its_result_make_the_round_trip(tiny_model, name):
    arguments, field, result, shown = CASES[name]
    fields = {"model": "any", "tools": [definition(name)], "input": HELLO}
    with deploy(tiny_model(script=Script(call=(name, arguments)))) as caller:
        responses = caller.openai.responses
        with responses.stream(**fields) as events:
            first = events.get_final_response()
        call = first.output[-1].model_dump(exclude_none=True)
        assert call["type"] == f"{name}_call"
        assert arguments.items() <= call[field].items()

        cut = responses.create(**fields, max_output_tokens=first.usage.output_tokens - 3)
        assert [item.type for item in cut.output] == ["reasoning"]

        kind = "tool_search_output" if name == "tool_search" else f"{name}_call_output"
        key = "id" if name == "local_shell" else "call_id"
        items = [first.output[0].model_dump(), call, {"type": kind, key: call["call_id"], **result}]
        fields["input"] = [*HELLO, *items]
        second = responses.create(**fields)
    assert second.output_text == ANSWER
    body = ResponsesBody.read(fields)
    chat = body.request(body.input, Thinking()).chat
    assert (chat.messages[-1].content, chat.messages[-1].tool_call_id) == (shown, call["call_id"])
    assert json.loads(chat.messages[-2].tool_calls[0].arguments) == arguments
    if name == "tool_search":
        assert [tool.name for tool in chat.tools] == [name, "get_weather"]
    else:
        assert second.usage.input_tokens_details.cached_tokens >= first.usage.total_tokens - 1


def test_arguments_that_do_not_fit_arrive_as_a_functions(tiny_model):
    with deploy(tiny_model(script=Script(call=("shell", {"cmd": "ls"})))) as caller:
        call = caller.openai.responses.create(input="Hello", tools=[{"type": "shell"}]).output[-1]
    assert (call.type, call.name, call.arguments) == ("function_call", "shell", '{"cmd": "ls"}')


def test_only_a_local_shell_is_offered_and_it_can_be_forced():
    def chat(environment, **fields):
        tools = [{"type": "shell", "environment": environment}]
        body = ResponsesBody.read({"input": "Hello", "tools": tools, **fields})
        return body.request(body.input, Thinking()).chat

    assert chat({"type": "container_auto"}).tools == ()
    skill = {"name": "pdf", "description": "Reads PDFs.", "path": "/skills/pdf"}
    forced = chat({"type": "local", "skills": [skill]}, tool_choice={"type": "shell"})
    assert forced.tool_choice.name == forced.tools[0].name == "shell"
    assert "/skills/pdf" in forced.tools[0].description
