"""Text and two calls in one streamed turn, as each SDK folds them."""

import json

import pytest

from tests.server.deployment import CITY, HELLO, WEATHER, deploy
from tests.support.script import Script

# A piece can appear only once, so the second call's markers are spelled in parts.
SECOND = 'call>\n{"name": "get_weather", "arguments": {"city": "Bodø"}}\n</tool_c'
CHAINS = (("\n\n", "Peeking.", "<tool_call>"), ("</tool_call>", "\n<tool_", SECOND, "all>\n"))
CITIES = [CITY, {"city": "Bodø"}]


@pytest.fixture(scope="module")
def busy(tiny_model):
    with deploy(tiny_model(script=Script(call=("get_weather", CITY), chains=CHAINS))) as deployment:
        yield deployment


def test_chat_completions(busy):
    tools = [{"type": "function", "function": WEATHER}]
    with busy.openai.chat.completions.stream(model="any", messages=HELLO, tools=tools) as stream:
        (choice,) = stream.get_final_completion().choices
    calls = choice.message.tool_calls
    assert (choice.message.content, choice.finish_reason) == ("Peeking.", "tool_calls")
    assert [json.loads(call.function.arguments) for call in calls] == CITIES
    assert calls[0].id != calls[1].id


def test_responses(busy):
    tools = [{"type": "function", **WEATHER}]
    with busy.openai.responses.stream(model="any", input="Hello", tools=tools) as stream:
        _, text, *calls = stream.get_final_response().output
    assert text.content[0].text == "Peeking."
    assert [json.loads(call.arguments) for call in calls] == CITIES
    assert calls[0].call_id != calls[1].call_id


def test_messages(busy):
    tools = [{"name": "get_weather", "input_schema": WEATHER["parameters"]}]
    fields = {"model": "any", "max_tokens": 64, "messages": HELLO, "tools": tools}
    with busy.anthropic.messages.stream(**fields) as stream:
        text, *calls = stream.get_final_message().content
    assert (text.text, [call.input for call in calls]) == ("Peeking.", CITIES)
    assert calls[0].id != calls[1].id


def test_ollama(busy):
    lines = busy.ollama.chat("any", HELLO, tools=[{"function": WEATHER}], stream=True)
    calls = [call for line in lines for call in line.message.tool_calls or []]
    assert [call.function.arguments for call in calls] == CITIES
