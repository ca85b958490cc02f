"""Playing the model: feeding a reply to a parser, and writing one as a template would."""

import json
import os
from dataclasses import replace

from ds4.chat.conversation import Chat, Message, Thinking, Tool, ToolCall
from ds4.chat.output.deltas import CallArguments, CallStart, Reasoning, Text

WEATHER = Tool(
    "get_weather",
    "Looks the weather up.",
    {
        "type": "object",
        "properties": {
            "city": {"type": "string"},
            "days": {"type": "integer"},
            "exact": {"type": "boolean"},
            "hours": {"type": "array", "items": {"type": "number"}},
            "note": {"type": ["string", "null"]},
            "where": {"type": "object"},
        },
        "required": ["city"],
    },
)
CLOCK = Tool("clock", "Tells the time.", {"type": "object", "properties": {}})
TOOLS = (WEATHER, CLOCK)


def ask(text="Hello there", *, think=None, budget=None, effort=None, **fields):
    return Chat((Message("user", text),), thinking=Thinking(think, effort, budget), **fields)


def extend(chat, *messages):
    return replace(chat, messages=(*chat.messages, *messages))


def call(name="get_weather", id="call_abcdefghi", **arguments):
    return ToolCall(id, name, json.dumps(arguments, ensure_ascii=False))


def results(turn, text="Sunny"):
    return [Message("tool", text, tool_call_id=each.id) for each in turn.tool_calls]


def meaning(message):
    return [(each.name, json.loads(each.arguments)) for each in message.tool_calls]


def feed(parser, tokens, *, ended=True):
    """The message, after checking that it is what the deltas add up to."""
    deltas = []
    for token in tokens:
        deltas += parser.push(token)
        if parser.done:
            break
    deltas += parser.finish(ended or parser.done)
    assert fold(deltas) == parser.message()
    return parser.message()


def parse(model, chat, text, *, stop=(), ended=True):
    """Parses the text in its own tokens and byte by byte, which must agree."""
    prompt = model.format.prompt(chat)
    whole, spelled = (
        feed(model.format.parser(prompt, stop), tokens, ended=ended)
        for tokens in (model.encode(text), model.spell(text))
    )
    assert without_ids(whole) == without_ids(spelled)
    return whole


def without_ids(message):
    return replace(message, tool_calls=tuple(replace(each, id="") for each in message.tool_calls))


def fold(deltas):
    starts = [delta for delta in deltas if isinstance(delta, CallStart)]
    assert [start.index for start in starts] == list(range(len(starts)))
    assert all(delta.text for delta in deltas if not isinstance(delta, CallStart))

    def text(kind, index=None):
        chosen = [delta for delta in deltas if isinstance(delta, kind)]
        return "".join(delta.text for delta in chosen if getattr(delta, "index", None) == index)

    calls = [ToolCall(each.id, each.name, text(CallArguments, each.index)) for each in starts]
    return Message("assistant", text(Text), text(Reasoning) or None, tuple(calls))


def written(model, chat, turn):
    """The text of a turn that calls tools, cut from the template's rendering of it."""
    prompt = model.format.prompt(chat)
    later = model.format.prompt(extend(chat, turn, *results(turn))).text
    text = later[len(os.path.commonprefix([prompt.text, later])) :]  # noqa: RUF071
    if not later.startswith(prompt.text):  # The history is not what the model was shown.
        text = later[later.rindex(prompt.plan.calls.openers[0]) :]
        if prompt.plan.start == "thinking":
            text = (turn.reasoning or "") + prompt.plan.style.close + text
    for stop in model.format.stop_ids.tokens:
        text = text.partition(stop.text)[0]
    return text


def raw_parser(model, stop):
    return model.format.parser(model.format.token_prompt([]), stop)
