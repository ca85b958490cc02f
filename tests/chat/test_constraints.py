import json
import random
from dataclasses import replace

import jsonschema
import numpy as np
import pytest

from ds4.chat.conversation import Message, Tool, ToolChoice
from ds4.errors import RequestError
from tests.chat.replies import CLOCK, TOOLS, WEATHER, ask, call, extend, meaning, written
from tests.chat.test_thinking import MARKUP
from tests.chat.vendors import CALLERS, THINKERS, VENDORS, vendor

SCHEMA = {
    "type": "object",
    "properties": {
        "code": {"type": "string", "pattern": "^[A-C]{2}\\d$"},
        "count": {"type": "integer", "minimum": 1, "maximum": 9},
        "day": {"type": "string", "format": "date"},
        "kind": {"enum": ["a b", "c", 4]},
        "note": {"type": ["string", "null"], "maxLength": 3},
        "stops": {"type": "array", "items": {"$ref": "#/$defs/stop"}, "maxItems": 2},
    },
    "required": ["code", "stops"],
    "additionalProperties": False,
    "$defs": {
        "stop": {
            "type": "object",
            "properties": {"at": {"type": "boolean"}, "by": {"const": "bus"}},
            "required": ["by"],
            "additionalProperties": False,
        }
    },
}
STRICT = Tool("book", "Books a trip.", SCHEMA, strict=True)
REQUIRED = ToolChoice("required")


def allowed(parser):
    mask = parser.allowed()
    if mask is None:
        return None
    return np.flatnonzero(np.unpackbits(mask.view(np.uint8), bitorder="little")).tolist()


def babble(model, chat, seed, start=""):
    """The reply of a model that writes `start`, and then any token that it may."""
    parser, choices = model.format.parser(model.format.prompt(chat), ()), random.Random(seed)
    assert parser.constrained
    for token in model.encode(start):
        parser.push(token)
    for _ in range(3000):
        if parser.done:
            break
        for token in parser.take_forced():
            parser.push(token)
        token = choices.choice(allowed(parser))
        if token in model.format.stop_ids.ids:
            break
        parser.push(token)
    parser.finish(True)
    assert parser.completed
    return parser.message()


def follow(model, chat, text):
    """Feeds text that the masks must allow, and that must be allowed to end."""
    parser = model.format.parser(model.format.prompt(chat), ())
    for index, token in enumerate(tokens := model.encode(text)):
        options = allowed(parser)
        assert options is None or token in options, model.format.decode(tokens[: index + 1])
        parser.push(token)
    assert model.format.stop_ids.ids <= set(allowed(parser))
    parser.finish(True)
    return parser.message()


@pytest.mark.parametrize("name", VENDORS)
@pytest.mark.parametrize("think", [True, False])
def test_whatever_the_model_picks_the_answer_fits_the_schema(name, think):
    for seed in range(2):
        message = babble(vendor(name), ask(schema=SCHEMA, think=think, budget=4), seed)
        jsonschema.validate(json.loads(message.content), SCHEMA)


@pytest.mark.parametrize("name", THINKERS)
def test_the_schema_applies_after_thinking(name):
    before, after = MARKUP[name]
    text = f'{before}Not JSON }}{after}{{"code": "AB1", "stops": []}}'
    message = follow(vendor(name), ask(schema=SCHEMA), text)
    assert (message.reasoning, message.content) == ("Not JSON }", '{"code": "AB1", "stops": []}')


def test_a_turn_cannot_end_inside_the_thought_before_a_required_answer():
    model = vendor("qwen3.5")
    parser = model.format.parser(model.format.prompt(ask(schema=SCHEMA)), ())
    assert set(range(model.vocabulary)) - set(allowed(parser)) == model.format.stop_ids.ids


@pytest.mark.parametrize("name", CALLERS)
@pytest.mark.parametrize("think", [True, False])
def test_whatever_the_model_picks_a_forced_call_fits_its_tool(name, think):
    chat = ask(tools=(STRICT, CLOCK), think=think, budget=4)
    for seed in range(2):
        for choice in (REQUIRED, ToolChoice("required", "book")):
            message = babble(vendor(name), replace(chat, tool_choice=choice), seed)
            assert message.tool_calls
            assert message.content == ""
            for tool, arguments in meaning(message):
                jsonschema.validate(arguments, {"book": SCHEMA, "clock": {"const": {}}}[tool])
        assert [tool for tool, _ in meaning(message)] == ["book"]


@pytest.mark.parametrize("name", CALLERS)
@pytest.mark.parametrize("choice", [REQUIRED, ToolChoice()])
def test_the_grammar_allows_calls_as_the_template_writes_them(name, choice):
    chat = ask(tools=(replace(WEATHER, strict=True), CLOCK), tool_choice=choice)
    calls = (call(city=" a <b>\n", days=3, hours=[1.5], where={"a": {"b": "c"}}), call("clock"))
    turn = Message("assistant", "", "Hm", calls[: 1 if name in ("llama", "gpt-oss") else 2])
    message = follow(vendor(name), chat, written(vendor(name), ask(tools=TOOLS), turn))
    assert meaning(message) == meaning(turn)


@pytest.mark.parametrize("name", CALLERS)
def test_a_strict_tool_binds_only_once_the_model_begins_a_call(name):
    model, chat = vendor(name), ask(tools=(STRICT,))
    text = written(model, chat, Message("assistant", "", "Hm", (call("book"),)))
    assert model.format.parser(model.format.prompt(chat), ()).allowed() is None
    for seed in range(3):
        for tool, arguments in meaning(babble(model, chat, seed, text.partition("book")[0])):
            assert tool == "book"
            jsonschema.validate(arguments, SCHEMA)


@pytest.mark.parametrize("name", ["qwen3", "glm4.7", "llama", "gpt-oss"])
def test_with_a_schema_and_tools_the_reply_is_either(name):
    chat = ask(tools=(STRICT,), schema={"const": {"name": "<tool_call>x</tool_call>"}}, think=False)
    replies = [babble(vendor(name), chat, seed) for seed in range(16)]
    answers = {"".join(each.content.split()) for each in replies if not each.tool_calls}
    assert answers == {'{"name":"<tool_call>x</tool_call>"}'}
    assert any(each.tool_calls for each in replies)


def test_a_continued_answer_is_held_to_the_rest_of_the_schema():
    def chat(start):
        return replace(extend(ask(schema=SCHEMA), Message("assistant", start)), continue_last=True)

    rest = babble(vendor("qwen3"), chat('{"code": "A'), 0).content
    jsonschema.validate(json.loads('{"code": "A' + rest), SCHEMA)
    with pytest.raises(RequestError, match="does not fit"):
        vendor("qwen3").format.prompt(chat("Sure"))


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ({"type": "array", "uniqueItems": True}, "uniqueItems"),
        ({"not": {"type": "string"}}, "not"),
        ({"type": "string", "format": "colour"}, "format"),
        ({"type": "strung"}, "strung"),
        ({"$ref": "#/$defs/missing"}, "missing"),
        ({"$ref": "https://example.invalid/schema.json"}, "example.invalid"),
    ],
)
@pytest.mark.parametrize("name", ["qwen3", "qwen3.5", "gemma4"])
def test_an_unsupported_schema_is_refused_by_keyword(name, schema, cause):
    format = vendor(name).format
    tool = Tool("odd", "", {"type": "object", "properties": {"x": schema}})
    strict = ask(tools=(replace(tool, strict=True),))
    for chat, field in ((ask(schema=schema), "response_format"), (strict, "tools")):
        with pytest.raises(RequestError, match=cause) as raised:
            format.prompt(chat)
        assert raised.value.field == field
    assert format.parser(format.prompt(ask(tools=(tool,), tool_choice=REQUIRED)), ()).constrained


@pytest.mark.parametrize("name", CALLERS)
def test_a_tool_that_is_not_strict_takes_any_arguments_beside_a_strict_one(name):
    chat = ask(tools=(STRICT, WEATHER))
    turn = Message("assistant", "", "Hm", (call(unlisted="x", days=[1]),))
    message = follow(vendor(name), chat, written(vendor(name), chat, turn))
    assert json.loads(message.tool_calls[0].arguments)["unlisted"] == "x"


@pytest.mark.parametrize("name", ["qwen3", "qwen3.5", "gemma4"])
def test_a_token_that_runs_past_a_marker_cannot_break_the_grammar(name, monkeypatch):
    model, (before, after) = vendor(name), MARKUP[name]
    parser = model.format.parser(model.format.prompt(ask(schema={"const": 7})), ())
    for token in model.encode(before + "Hm"):
        parser.push(token)
    with monkeypatch.context() as patch:
        patch.setattr(model.tokenizer, "token_bytes", lambda _: f"{after}Sure".encode())
        parser.push(0)
    parser.push(model.spell("7")[0])
    assert (parser.message().content, parser.done) == ("7", True)


def test_an_ordinary_request_is_not_constrained():
    format = vendor("qwen3").format
    assert not format.parser(format.prompt(ask(tools=TOOLS)), ()).constrained
