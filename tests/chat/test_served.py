"""Tool loops and schemas through the real engine."""

import json
import queue
from contextlib import closing
from dataclasses import replace

import jsonschema
import pytest

from ds4.chat.conversation import Chat, Message, ToolChoice
from ds4.engine.request import Sampling
from ds4.service.events import Failed, Finished, Scored
from ds4.service.requests import ChatRequest, Generation
from ds4.service.startup import start
from ds4.settings import Settings
from tests.chat.replies import TOOLS, ask, extend, meaning, results
from tests.support.architectures import CACHE_KINDS
from tests.support.script import Script

ARGUMENTS = {"city": "Oslo", "days": 3}
WORD = {"type": "string", "maxLength": 12}
DIGIT = {"type": "integer", "minimum": 0, "maximum": 9}


def record(**properties):
    return {
        "type": "object",
        "properties": properties,
        "required": list(properties),
        "additionalProperties": False,
    }


SCHEMAS = [
    {"type": "object", "maxProperties": 1, "additionalProperties": DIGIT},
    {"type": "boolean"},
    {"enum": ["red", "grün", 3, None]},
    {"type": "array", "items": DIGIT, "minItems": 2, "maxItems": 4},
    {"type": "array", "prefixItems": [WORD, DIGIT], "items": False, "minItems": 2},
    record(name=WORD, age={"type": "integer", "minimum": 18, "maximum": 99}),
    record(step={"type": "integer", "multipleOf": 5, "exclusiveMinimum": 0, "maximum": 50}),
    record(price={"type": "number", "minimum": -2, "maximum": -1, "multipleOf": 0.5}),
    record(code={"type": "string", "pattern": "^[A-Z]{3}-[0-9]{2}$"}),
    record(day={"type": "string", "format": "date"}),
    record(host={"type": "string", "format": "ipv4"}),
    record(word={"type": "string", "minLength": 5, "maxLength": 5}),
    record(kind={"const": 'say "<|im_end|>"'}),
    record(note={"type": ["string", "null"], "maxLength": 8}),
    record(outer=record(inner=record(leaf={"type": "boolean"}))),
    record(pets={"type": "array", "items": record(name=WORD), "minItems": 1, "maxItems": 2}),
    {"anyOf": [record(cat=WORD), record(dog=DIGIT)]},
    {"oneOf": [DIGIT, {"type": "null"}]},
    {"allOf": [{"type": "integer", "minimum": 40}, {"maximum": 45}]},
    {**record(a={"$ref": "#/$defs/d"}, 名前=WORD), "required": ["a"], "$defs": {"d": DIGIT}},
]


def serve(path):
    return closing(start(Settings(model=str(path))))


def together(service, chats, **options):
    """Each chat's last event and its tokens' log-probabilities."""
    generation = Generation(sampling=Sampling(temperature=0), **{"max_tokens": 80, **options})
    inboxes = [queue.SimpleQueue() for _ in chats]
    handles = [
        service.submit(ChatRequest(chat, generation), inbox.put)
        for chat, inbox in zip(chats, inboxes, strict=True)
    ]
    endings = []
    for handle, inbox in zip(handles, inboxes, strict=True):
        logprobs = []
        while not isinstance(event := inbox.get(timeout=300), Finished | Failed):
            logprobs += [event.token.logprob] if isinstance(event, Scored) else []
        handle.close()
        assert isinstance(event, Finished), event
        endings.append((event, logprobs))
    return endings


def test_a_constrained_request_and_a_plain_one_each_equal_their_solo_run(tiny_model):
    model, schema = tiny_model(), record(day=DIGIT, sure={"type": "boolean"})
    chats = [ask("Plain"), ask("Bound", schema=schema)]
    with serve(model.path) as service:
        batched = together(service, chats, logprobs=0)
        solo = [together(service, [chat], logprobs=0)[0] for chat in chats]
    for (one, scores), (other, expected) in zip(batched, solo, strict=True):
        assert (one.message, one.reason) == (other.message, "stop")
        assert one.message.reasoning == model.script.thought_text
        assert scores == pytest.approx(expected, abs=1e-3)
    assert batched[0][0].message.content == model.script.answer_text
    jsonschema.validate(json.loads(batched[1][0].message.content), schema)


@pytest.mark.parametrize("architecture", CACHE_KINDS.values())
def test_a_tool_loop_prefills_only_what_is_new(tiny_model, architecture):
    model = tiny_model(architecture, script=Script(call=("get_weather", ARGUMENTS)))
    chat = ask(tools=TOOLS)
    with serve(model.path) as service:
        ((first, _),) = together(service, [chat])
        turn = first.message
        assert (first.reason, meaning(turn)) == ("tool_calls", [("get_weather", ARGUMENTS)])

        reordered = replace(turn.tool_calls[0], arguments='{"days":3,"city":"Oslo"}')
        chat = extend(chat, replace(turn, tool_calls=(reordered,)), *results(turn))
        ((second, _),) = together(service, [chat])
        assert second.message.content == model.script.answer_text
        # The stop token was sampled, but need not have been computed.
        live = first.usage.prompt_tokens + first.usage.completion_tokens - 1
        assert second.usage.cached_tokens >= live

        service.wait_until_idle()
        chat = extend(chat, second.message, Message("user", "More"))
        ((third, _),) = together(service, [chat], max_tokens=1)
    new = model.encode("\nMore<|im_end|>\n<|im_start|>assistant\n<think>\n")
    assert third.usage.prompt_tokens - third.usage.cached_tokens <= len(new)


def test_a_model_that_would_answer_calls_the_named_tool_after_its_budget(tiny_model):
    chat = ask(tools=TOOLS, tool_choice=ToolChoice("required", "clock"), budget=3)
    with serve(tiny_model(script=Script(thinking="endless")).path) as service:
        ((ending, _),) = together(service, [chat])
    assert (ending.reason, meaning(ending.message)) == ("tool_calls", [("clock", {})])
    assert ending.usage.reasoning_tokens == 3


def test_smollm2_writes_valid_json_for_twenty_schemas(smollm2_4bit):
    question = (Message("system", "Reply in JSON."), Message("user", "Describe a cat briefly."))
    with serve(smollm2_4bit) as service:
        endings = together(service, [Chat(question, schema=schema) for schema in SCHEMAS])
    assert len(SCHEMAS) == 20
    for schema, (ending, _) in zip(SCHEMAS, endings, strict=True):
        assert ending.reason == "stop", ending.message.content
        value = json.loads(ending.message.content)
        jsonschema.validate(value, schema, format_checker=jsonschema.FormatChecker())
