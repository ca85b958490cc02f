import json
from dataclasses import replace

import pytest

from ds4.chat.conversation import Message, Tool, ToolChoice
from ds4.chat.output.deltas import CallArguments
from ds4.errors import RequestError
from tests.chat.replies import TOOLS, ask, call, feed, meaning, parse, without_ids, written
from tests.chat.vendors import CALLERS, vendor

ARGUMENTS = {
    "city": '  Tromsø "N" \\ {a: [1]}, <b>\n\n  two\n',
    "days": 3,
    "exact": False,
    "hours": [1.5, -2],
    "note": "123",
    "where": {"near": ["a", {"b": None}], "up": True},
}
CHAT = ask(tools=TOOLS)
ONE_CALL = ("llama", "gpt-oss")
QWEN = "</think><tool_call>\n<function=get_weather>\n{}</function>\n</tool_call>"


def calling(name, *calls, reasoning=None, content=""):
    return written(vendor(name), CHAT, Message("assistant", content, reasoning, calls))


@pytest.mark.parametrize("name", CALLERS)
def test_a_rendered_call_parses_back_at_every_cut(name, monkeypatch):
    model = vendor(name)
    calls = (call(**ARGUMENTS), call("clock", "call_jklmnopqr"))[: 1 if name in ONE_CALL else 2]
    text = calling(name, *calls, reasoning="Look it up.")
    message = parse(model, CHAT, text)
    assert meaning(message) == meaning(Message("assistant", tool_calls=calls))
    assert (message.content, message.reasoning) == ("", "Look it up." if "Look" in text else None)
    assert len({each.id for each in message.tool_calls}) == len(calls)

    prompt, data = model.format.prompt(CHAT), text.encode()
    for cut in range(len(data) + 1):
        monkeypatch.setattr(model.tokenizer, "token_bytes", [data[:cut], data[cut:]].__getitem__)
        parser = model.format.parser(prompt, ())
        assert without_ids(feed(parser, [0, 1])) == without_ids(message)
        assert parser.completed


@pytest.mark.parametrize("name", CALLERS)
def test_a_limit_anywhere_in_a_call_leaks_no_markup_and_invents_no_arguments(name):
    model, text = vendor(name), calling(name, call(**ARGUMENTS), reasoning="Hm")
    prompt, tokens = model.format.prompt(CHAT), model.spell(text)
    whole = feed(model.format.parser(prompt, ()), tokens).tool_calls[0].arguments
    for cut in range(len(text[: text.index("get_weather")].encode()), len(tokens), 3):
        parser = model.format.parser(prompt, ())
        message = feed(parser, tokens[:cut], ended=False)
        assert message.content == "" or (name == "llama" and not message.tool_calls)
        for each in message.tool_calls:
            sent = each.arguments
            # A closing tag that the limit split cannot be told from text.
            assert whole.startswith((sent, sent[: sent.rfind("<")].rstrip("\\n")))
            assert parser.completed == (sent == whole)


@pytest.mark.parametrize("name", CALLERS)
def test_arguments_stream_while_they_are_written(name):
    model, text = vendor(name), calling(name, call(city="A long street"), reasoning="Hm")
    parser = model.format.parser(model.format.prompt(CHAT), ())
    deltas = [d for t in model.spell(text.partition(" street")[0]) for d in parser.push(t)]
    assert "".join(d.text for d in deltas if isinstance(d, CallArguments)) == '{"city": "A long'


@pytest.mark.parametrize(
    ("name", "inside"),
    [
        ("qwen3", "</tool_call>"),
        ("qwen3.5", "\n</parameter>\nx</function></tool_call>"),
        ("v3.2", "</｜DSML｜parameter> and </｜DSML｜invoke>"),
        ("glm4.7", "</arg_value>x</tool_call>"),
        ("kimi", "<|tool_call_end|>"),
        ("mistral", "[TOOL_CALLS]"),
        ("gemma4", '<|"|>x}<tool_call|>'),
    ],
)
def test_a_closing_tag_inside_an_argument_is_kept(name, inside):
    arguments = {"city": f"a{inside}b", "days": 1}
    message = parse(vendor(name), CHAT, calling(name, call(**arguments), reasoning="Hm"))
    assert meaning(message) == [("get_weather", arguments)]


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": "integer"}, "three", "three"),
        ({"type": "integer"}, "3.0", 3),
        ({"type": "integer"}, "3.5", "3.5"),
        ({"type": "number"}, "NaN", "NaN"),
        ({"type": "number"}, "1e999", "1e999"),
        ({"type": "boolean"}, "True", True),
        ({"type": "boolean"}, "1", "1"),
        ({"type": "array"}, "['a', None]", ["a", None]),
        ({"type": "array"}, "[1,", "[1,"),
        ({"type": "string"}, "null", "null"),
        ({"type": "string"}, "", ""),
        ({"type": ["string", "null"]}, "None", None),
        ({"anyOf": [{"type": "null"}, {"$ref": "#/$defs/count"}]}, "7", 7),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"$ref": "#/properties/x"}, "[1]", [1]),
        ({}, '{"a": 1}', {"a": 1}),
        ({}, "a b", "a b"),
    ],
)
def test_a_value_takes_the_type_of_its_schema_or_stays_a_string(schema, text, value):
    parameters = {"properties": {"x": schema}, "$defs": {"count": {"type": "integer"}}}
    chat = ask(tools=(Tool("get_weather", "", parameters),))
    message = parse(vendor("qwen3.5"), chat, QWEN.format(f"<parameter=x>\n{text}\n</parameter>\n"))
    assert message.tool_calls[0].arguments == json.dumps({"x": value})


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("qwen3", '<tool_call>{"arguments":{"city":"a\\nb"},"name":"get_weather"}</tool_call>'),
        ("qwen3", '<tool_call>\n{"name": "get_weather", "arguments": {"city": "a\nb"</tool_call>'),
        ("qwen3", r'<tool_call>{"name": "get_weather", "arguments": "{\"city\": \"a\\nb\"}"}'),
        ("qwen3-coder", "<function=get_weather><parameter=city>a\nb</parameter></function>"),
        (
            "qwen3-coder",
            "<tool_call>\n<function=get_weather>\n<parameter=city>\na\nb\n</parameter>",
        ),
        (
            "llama",
            '<|python_tag|>{"type": "function", "name": "get_weather", '
            '"parameters": {"city": "a\\nb"}}',
        ),
        (
            "gpt-oss",
            "<|channel|>commentary to=functions.get_weather <|constrain|>json"
            '<|message|>{"city":"a\\nb"}',
        ),
    ],
)
def test_the_ways_in_which_models_stray_from_their_format(name, text):
    message = parse(vendor(name), CHAT, text)
    assert (meaning(message), message.content) == ([("get_weather", {"city": "a\nb"})], "")


def test_a_call_before_thinking_closed_is_a_call():
    model = vendor("qwen3.5")
    parser = model.format.parser(model.format.prompt(CHAT), ())
    message = feed(parser, model.encode("I look.\n" + QWEN.format("").removeprefix("</think>")))
    assert (message.reasoning, message.content) == ("I look.", "")
    assert (meaning(message), parser.completed) == ([("get_weather", {})], True)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("qwen3", "Use <tool_call> and {braces}."),
        ("qwen3-coder", "Use <tool_call> or <function=some name> so."),
        ("glm4.6", "Use <tool_call> and then </tool_call>."),
        ("mistral", "[TOOL_CALLS] starts a call"),
        ("llama", '{"name": "Ada", "parameters": {}}'),
    ],
)
def test_markup_that_makes_no_call_is_text(name, text):
    assert parse(vendor(name), CHAT, text) == Message("assistant", text)


def test_text_around_a_call_is_kept_and_stop_strings_do_not_cut_arguments():
    text = "</think>Wait.\n\n" + QWEN.format("<parameter=city>\nEND\n</parameter>\n")[8:]
    message = parse(vendor("qwen3.5"), CHAT, text + "\nSo. END no", stop=["END"])
    assert (message.content, meaning(message)) == (
        "Wait.\n\nSo.",
        [("get_weather", {"city": "END"})],
    )


def test_harmony_commentary_is_text():
    text = (
        "<|channel|>commentary<|message|>One moment.<|end|>"
        "<|start|>assistant<|channel|>commentary to=functions.clock<|message|>{}"
    )
    message = parse(vendor("gpt-oss"), CHAT, text)
    assert (message.content, meaning(message)) == ("One moment.", [("clock", {})])


def test_without_parallel_calls_the_reply_ends_at_the_second():
    chat = replace(CHAT, tool_choice=ToolChoice(parallel=False))
    text = calling("qwen3", call(city="Oslo"), call("clock"))
    assert meaning(parse(vendor("qwen3"), chat, text)) == [("get_weather", {"city": "Oslo"})]


def test_tool_choice_none_keeps_the_prompt_and_bans_the_opening_token():
    model = vendor("qwen3")
    prompt = model.format.prompt(replace(CHAT, tool_choice=ToolChoice("none")))
    assert prompt.tokens == model.format.prompt(CHAT).tokens
    mask = model.format.parser(prompt, ()).allowed()
    banned = [id for id in range(model.vocabulary) if not mask[id // 32] >> id % 32 & 1]
    assert banned == [model.tokenizer.token_id("<tool_call>")]


def test_tool_choice_none_leaves_tools_out_where_no_one_token_opens_a_call():
    format = vendor("llama").format
    assert format.prompt(replace(CHAT, tool_choice=ToolChoice("none"))) == format.prompt(ask())


@pytest.mark.parametrize("chat", [ask(), CHAT])
def test_a_choice_of_a_tool_that_is_not_there_is_refused(chat):
    with pytest.raises(RequestError) as raised:
        vendor("qwen3").format.prompt(replace(chat, tool_choice=ToolChoice("required", "other")))
    assert raised.value.field == "tool_choice"
