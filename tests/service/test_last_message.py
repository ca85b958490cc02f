"""A last message of the assistant's is continued, unless it is finished."""

import queue
from contextlib import closing
from dataclasses import replace

import pytest

from ds4.chat.conversation import Chat, Message, Thinking, ToolChoice
from ds4.errors import RequestError
from ds4.service.events import Finished, Started
from ds4.service.requests import ChatRequest, Generation
from ds4.service.startup import start
from ds4.settings import Settings
from tests.chat.replies import TOOLS
from tests.chat.vendors import custom
from tests.support.asking import ask_all
from tests.support.script import Script
from tests.support.templates import PROMPT_OPENS

SCRIPT = Script(chains=(("Knock", " who?"), ("Ta-ta", "\t\t")))
SCHEMA = {"type": "object", "properties": {"a": {"type": "integer"}}, "required": ["a"]}


def ending_in(text, **fields):
    messages = (Message("user", "Hi"), Message("assistant", text))
    return Chat(messages, **{"continue_last": None, "thinking": Thinking(False), **fields})


@pytest.fixture(scope="module")
def service(tiny_model):
    with closing(start(Settings(model=str(tiny_model(script=SCRIPT).path)))) as service:
        yield service


def reply(service, chat, **generation):
    return ask_all(service, [ChatRequest(chat, Generation(**generation))])


@pytest.mark.parametrize(
    ("chat", "continued"),
    [
        (ending_in("It is"), True),
        (ending_in('{"a": ', schema=SCHEMA), True),
        (ending_in("<think>First,", schema=SCHEMA), True),
        (ending_in("It is 4.", schema=SCHEMA), False),
        (ending_in('{"a": 4}', schema=SCHEMA), False),
        (ending_in("[1] says so.", schema=SCHEMA), False),
        (ending_in("It is 4.", tools=TOOLS, tool_choice=ToolChoice("required")), False),
        (ending_in("It is 4.", template_options={"add_generation_prompt": True}), False),
        (ending_in("It is", continue_last=False), False),
    ],
)
def test_the_request_can_show_that_the_message_is_finished(chat, continued):
    prompt = custom(PROMPT_OPENS.text).format.prompt(chat)
    assert prompt.chat.continue_last is continued
    assert prompt.text.count("<|im_start|>assistant") == (1 if continued else 2)


def test_a_client_that_insists_on_continuing_is_told_what_is_wrong():
    chat = ending_in("It is 4.", schema=SCHEMA, continue_last=True)
    with pytest.raises(RequestError, match="does not fit the schema"):
        custom(PROMPT_OPENS.text).format.prompt(chat)


def test_a_real_prefill_is_continued(service):
    (answer,) = reply(service, ending_in("Knock"))
    assert answer.message.content == " who?"
    assert isinstance(answer.events[0], Started)


@pytest.mark.parametrize("text", [SCRIPT.answer_text, "Ta-ta"])
@pytest.mark.parametrize("n", [1, 3])
def test_a_new_turn_starts_where_the_model_adds_nothing(service, text, n):
    chat = ending_in(text)
    new_turn = service.count_tokens(replace(chat, continue_last=False))
    for answer in reply(service, chat, n=n):
        assert answer.message.content == SCRIPT.answer_text
        assert sum(isinstance(event, Started | Finished) for event in answer.events) == 2
        assert answer.started.prompt_tokens == answer.finished.usage.prompt_tokens == new_turn
    service.wait_until_idle()
    assert service.status().running == 0


def test_an_empty_reply_stands_if_it_was_asked_for(service):
    (insisted,) = reply(service, ending_in(SCRIPT.answer_text, continue_last=True))
    (stopped,) = reply(service, ending_in("Knock"), stop=(" who",))
    assert insisted.message.content == stopped.message.content == ""


def test_a_client_that_leaves_gets_no_new_turn(service):
    inbox = queue.SimpleQueue()
    service.submit(ChatRequest(ending_in(SCRIPT.answer_text)), inbox.put).close()
    service.wait_until_idle()
    assert not any(isinstance(inbox.get(), Finished) for _ in range(inbox.qsize()))
