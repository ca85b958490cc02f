import json
from dataclasses import replace

import pytest

from ds4.chat.conversation import Message
from ds4.chat.prompt.replay import CallMemory, SampledTurn
from tests.chat.replies import TOOLS, ask, call, extend, feed, results, written
from tests.chat.vendors import CALLERS, vendor

CHAT = ask(tools=TOOLS)
KEEP_THE_THOUGHT = [name for name in CALLERS if name not in ("r1", "v3.1")]
"""The others never show the model its own turn as it wrote it."""


def sample(name, chat, city="Oslo"):
    """A turn in spacing and tokens that the template and the tokenizer would not choose."""
    model = vendor(name)
    text = written(model, CHAT, Message("assistant", "", "Look.", (call(city=city, days=3),)))
    text = text.replace('"days": 3', '"days":3').replace("days:3", "days: 3")
    before, _, after = text.partition(city)
    tokens = model.encode(before) + model.spell(city) + model.encode(after)
    prompt = model.format.prompt(chat)
    return prompt.tokens + tokens, feed(model.format.parser(prompt, ()), tokens)


def reordered(turn, **changes):
    arguments = dict(reversed(json.loads(turn.tool_calls[0].arguments).items())) | changes
    return replace(turn, tool_calls=(replace(turn.tool_calls[0], arguments=json.dumps(arguments)),))


@pytest.mark.parametrize("name", KEEP_THE_THOUGHT)
def test_each_prompt_of_a_loop_extends_what_was_sampled(name):
    format, chat = vendor(name).format, CHAT
    for city in ("Oslo", "the user"):
        live, turn = sample(name, chat, city)
        prefix = format.next_prefix(chat, turn)
        chat = extend(chat, reordered(turn), *results(turn))
        prompt = format.prompt(chat)
        assert prompt.tokens[: len(live)] == live
        assert prompt.tokens[: len(prefix.tokens)] == prefix.tokens
        assert prompt.tokens[len(live)] in format.stop_ids.ids
        assert format.decode(prompt.tokens) == prompt.text


@pytest.mark.parametrize("name", ["smollm3", "qwen3-coder"])
@pytest.mark.parametrize("gap", ["", " ", "\n\n\n"])
def test_the_space_between_a_text_and_its_calls_is_put_back(name, gap):
    model, chat = vendor(name), ask(tools=TOOLS, think=False)
    prompt = model.format.prompt(chat)
    calls = prompt.plan.calls.example("get_weather", "city", "Oslo", "")
    sampled = model.encode(f"Let me look.{gap}{calls}")
    turn = feed(model.format.parser(prompt, ()), sampled)
    later = model.format.prompt(extend(chat, turn, *results(turn))).tokens
    assert later[: len(prompt.tokens) + len(sampled)] == prompt.tokens + sampled


@pytest.mark.parametrize("name", CALLERS)
def test_reasoning_that_the_client_dropped_is_not_put_back(name):
    format = vendor(name).format
    _, turn = sample(name, CHAT)
    bare = replace(turn, reasoning=None)
    prompt = format.prompt(extend(CHAT, reordered(bare), *results(turn)))
    assert "Look." not in prompt.text
    assert prompt == format.prompt(extend(CHAT, bare, *results(turn)))


@pytest.mark.parametrize("name", CALLERS)
def test_a_replayed_turn_reads_as_the_template_writes_it_once_the_loop_is_over(name):
    format = vendor(name).format
    _, turn = sample(name, CHAT)
    unknown = replace(turn.tool_calls[0], id="x" + turn.tool_calls[0].id)
    texts = [
        format.prompt(
            extend(CHAT, each, *results(each), Message("assistant", "Fine."), Message("user", "So"))
        ).text.replace(" ", "")
        for each in (turn, replace(turn, tool_calls=(unknown,)))
    ]
    assert texts[0] == texts[1]


def test_a_call_that_the_client_edited_is_rendered_as_sent():
    _, turn = sample("qwen3", CHAT)
    chat = extend(CHAT, reordered(turn, city="Rome"), *results(turn))
    text = vendor("qwen3").format.prompt(chat).text
    assert '{"days": 3, "city": "Rome"}' in text


def test_a_template_that_writes_a_later_call_differently_loses_no_message():
    chat = CHAT
    for city in ("Oslo", "Rome"):
        _, turn = sample("r1", CHAT, city)
        chat = extend(chat, turn, *results(turn, f"Sunny in {city}"))
    text = vendor("r1").format.prompt(chat).text
    assert [text.count(city) for city in ("Oslo", "Rome")] == [2, 2]


def test_the_memory_forgets_the_turn_that_was_used_longest_ago():
    model = vendor("qwen3")
    memory = CallMemory(model.tokenizer, model.format._escaper, capacity=10)
    turns = [Message("assistant", tool_calls=(call(id=id),)) for id in "abc"]
    for turn in turns:
        memory.remember(SampledTurn(turn, model.spell("four"), "", None, 0))
        assert memory.recall(turns[0])
    assert [bool(memory.recall(turn)) for turn in turns] == [True, False, True]
