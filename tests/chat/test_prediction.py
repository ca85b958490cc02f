from dataclasses import replace

import pytest

from ds4.chat.conversation import Chat, Message, Thinking
from tests.chat.replies import TOOLS, ask, call, extend, results
from tests.chat.vendors import CALLERS, VENDORS, custom, vendor

FRAMING = 24
"""More tokens than any template puts around a message."""
RULES = Message("system", "Be brief.")


def shared(first, second):
    pairs = zip(first, second, strict=False)
    return next((i for i, (a, b) in enumerate(pairs) if a != b), min(len(first), len(second)))


def sent_back(turn, echo):
    return turn if echo else replace(turn, reasoning=None)


def loop(echo, think=True, steps=2):
    chat = Chat((RULES, Message("user", "Weather?")), TOOLS, thinking=Thinking(think))
    for step in range(steps):
        turn = Message(
            "assistant", "", "Look." if think else None, (call(id=f"call_{step}", city="Oslo"),)
        )
        chat = extend(chat, sent_back(turn, echo), *results(turn))
    return chat


@pytest.mark.parametrize("name", VENDORS)
@pytest.mark.parametrize(("think", "echo"), [(True, True), (True, False), (False, False)])
def test_the_next_prompt_starts_with_the_prediction_and_leaves_this_one_at_a_mark(
    name, think, echo
):
    format = vendor(name).format
    reply = Message("assistant", "It is four.", "Add them." if think else None)
    chat = extend(ask(think=think), sent_back(reply, echo), Message("user", "Again?"))
    prompt, prefix = format.prompt(chat), format.next_prefix(chat, reply)
    for text in ("Thanks", "\n\n{}", " "):
        following = format.prompt(extend(chat, sent_back(reply, echo), Message("user", text)))
        assert following.tokens[: len(prefix.tokens)] == prefix.tokens
    assert prefix.text.count("It is four.") == 2
    assert len(following.tokens) - len(prefix.tokens) < FRAMING + 8
    assert shared(prompt.tokens, following.tokens) in (prompt.marks[-1], len(prompt.tokens))


@pytest.mark.parametrize("name", CALLERS)
@pytest.mark.parametrize(("think", "echo"), [(True, True), (True, False), (False, False)])
def test_a_tool_loop_is_predicted_at_each_step_and_at_its_end(name, think, echo):
    format, chat = vendor(name).format, loop(echo, think)
    prompt = format.prompt(chat)

    turn = Message("assistant", "", "More." if think else None, (call(id="call_x", city="Rome"),))
    prefix = format.next_prefix(chat, turn)
    following = format.prompt(extend(chat, sent_back(turn, echo), *results(turn, '{"a": 1}')))
    assert following.tokens[: len(prefix.tokens)] == prefix.tokens
    assert "Rome" in prefix.text
    left = shared(prompt.tokens, following.tokens)
    assert left == len(prompt.tokens) or any(0 <= left - mark <= 1 for mark in prompt.marks)

    answer = Message("assistant", "Sunny all over.", "Done." if think else None)
    ended = format.prompt(extend(chat, sent_back(answer, echo), Message("user", "Thanks")))
    final = format.next_prefix(chat, answer)
    assert ended.tokens[: len(final.tokens)] == final.tokens
    assert "Sunny all over." in final.text
    left = shared(prompt.tokens, ended.tokens)
    assert any(0 <= left - mark <= 1 for mark in prompt.marks)
    if left < len(prompt.tokens) - FRAMING:  # The template rewrites the loop.
        assert left in prefix.marks


@pytest.mark.parametrize("name", VENDORS)
def test_a_mark_ends_what_chats_with_one_system_message_and_tools_share(name):
    format, tools = vendor(name).format, TOOLS if name in CALLERS else ()
    one, other = (
        format.prompt(Chat((RULES, Message("user", text)), tools)) for text in ("Hello", "Bye")
    )
    assert shared(one.tokens, other.tokens) in one.marks
    assert list(one.marks) == sorted(set(one.marks))


def test_a_sequel_that_the_template_refuses_fails_nothing():
    template = (
        "{% if messages | length > 1 %}{{ raise_exception('One turn only') }}{% endif %}"
        "{{ messages[0].content }}"
    )
    format = custom(template).format
    assert format.prompt(ask()).marks == ()
    assert format.next_prefix(ask(), Message("assistant", "Yes")) is None


@pytest.mark.parametrize("name", CALLERS)
def test_a_position_is_traced_to_the_message_that_was_edited(name):
    format, chat = vendor(name).format, extend(loop(echo=True), Message("assistant", "Fine."))
    chat = extend(chat, Message("user", "And you?"))
    tokens = format.prompt(chat).tokens
    for index, message in enumerate(chat.messages):
        if message.tool_calls:
            edited = replace(message, tool_calls=(call(id=message.tool_calls[0].id, city="Rome"),))
        else:
            edited = replace(message, content=message.content[:2] + "!")
        other = replace(
            chat, messages=(*chat.messages[:index], edited, *chat.messages[index + 1 :])
        )
        assert format.message_at(other, shared(tokens, format.prompt(other).tokens)) == index
    assert format.message_at(chat, 0) is None
    assert format.message_at(chat, len(tokens)) is None
