"""Replies and schemas that no well-behaved model or client would write."""

import random
import re
from contextlib import suppress

import pytest

from ds4.chat.conversation import Message, Tool, ToolChoice
from ds4.errors import RequestError
from tests.chat.replies import TOOLS, ask, call, extend, parse, results, written
from tests.chat.vendors import CALLERS, vendor

ROUNDS = 12
PIECE = re.compile(r"<[^<>]*>|\[[A-Z_/]+\]|\w+|.", re.DOTALL)
KEYWORDS = ["type", "properties", "required", "items", "enum", "const", "anyOf", "allOf", "$ref"]
KEYWORDS += ["pattern", "format", "minLength", "maxItems", "additionalProperties"]
VALUES = [None, True, -1, 2, 1.5, "string", "array", "object", "#", "(", "a/b\n", "\ud800", [], {}]


@pytest.mark.parametrize("name", CALLERS)
def test_a_garbled_reply_parses_alike_however_it_is_cut_and_can_be_sent_back(name):
    model, chat, dice = vendor(name), ask(tools=TOOLS), random.Random(name)
    turn = Message("assistant", "", "Hm", (call(city="a\\ é", hours=[1], where={"a": None}),))
    original = PIECE.findall(written(model, chat, turn))
    for _ in range(ROUNDS):
        pieces = list(original)
        for _ in range(dice.randint(1, 4)):
            at = dice.randrange(len(pieces) + 1)
            pieces[at : at + dice.randint(0, 3)] = dice.choices(original, k=dice.randint(0, 3))
        reply = parse(model, chat, "".join(pieces), ended=dice.random() < 0.7, stop=["é"])
        following = results(reply, "Result") or [Message("user", "Result")]
        assert "Result" in model.format.prompt(extend(chat, reply, *following)).text


@pytest.mark.parametrize("name", ["qwen3", "qwen3.5", "llama", "gemma4"])
def test_a_garbled_schema_is_served_or_refused(name):
    format, dice = vendor(name).format, random.Random(name)

    def value(depth):
        if depth == 0 or dice.random() < 0.4:
            return dice.choice(VALUES)
        if dice.random() < 0.3:
            return [value(depth - 1) for _ in range(2)]
        return {key: value(depth - 1) for key in dice.sample(KEYWORDS, 2)}

    served = 0
    for _ in range(4 * ROUNDS):
        schema = dice.choice(
            [{"properties": {"city": value(2)}}, {dice.choice(KEYWORDS): value(2)}]
        )
        tool = Tool("get_weather", "", schema, strict=dice.random() < 0.5)
        for chat in (ask(tools=(tool,), tool_choice=ToolChoice("required")), ask(schema=schema)):
            with suppress(RequestError):
                format.parser(format.prompt(chat), ()).allowed()
                served += 1
    assert served
