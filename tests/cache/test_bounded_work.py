"""Random histories with tool loops. While memory lasts, no request computes much that it has seen.

`test_state_machine.py` holds the results under every setting. This holds the tokens computed.
"""

import os
import random

import pytest

from ds4.chat.conversation import Chat, Message, Tool, ToolCall
from ds4.service import startup
from ds4.service.requests import ChatRequest, Generation
from ds4.settings import Settings
from ds4.tokens import as_tokens, common_prefix
from tests.support.asking import ask_all
from tests.support.driving import PATIENCE
from tests.support.reference import cold_logprobs

SEED = int(os.environ.get("DS4_TEST_SEED", "1"))
TOOLS = (Tool("run", "Runs a command.", {"type": "object"}),)
SLACK = 32
"""Tokens that are not worth a checkpoint of their own, such as the opening of a reply."""


class Client:
    """It pauses after each request, so that the rebuild has run before the next."""

    def __init__(self, service, folder):
        self.service, self.folder = service, folder

    def ask(self, messages, hang_up=False, **generation):
        """Returns the reply, the prompt's tokens and how many of them were computed."""
        request = ChatRequest(Chat(messages, tools=TOOLS), Generation(logprobs=0, **generation))
        prompt = self.service.chat_format.prompt(request.chat).tokens
        if hang_up:
            with self.service.events(request) as events:
                while not hasattr(next(events), "token"):
                    pass
        (answer,) = ask_all(self.service, [request])
        self.service.wait_until_idle()
        expected = cold_logprobs(self.folder, list(prompt), answer.ids)
        assert answer.logprobs == pytest.approx(expected, abs=2e-3)
        return answer.message, as_tokens(prompt), answer.computed


def tool_step(number):
    call = ToolCall(f"call_{number}", "run", "{}")
    return (
        Message("assistant", reasoning=f"Step {number} needs a look.", tool_calls=(call,)),
        Message("tool", f"The output of step {number}.", tool_call_id=call.id),
    )


@pytest.fixture
def client(tiny_model, architecture):
    folder = tiny_model(architecture).path
    settings = Settings(model=str(folder), kernels="off", kv_disk_space_mb=0, step_timeout=PATIENCE)
    service = startup.start(settings)
    yield Client(service, folder)
    service.close()


def test_regenerating_after_a_long_tool_loop_computes_one_token(client):
    messages = (Message("user", "Go"), *(m for number in range(6) for m in tool_step(number)))
    reply, _, _ = client.ask(messages)
    assert client.service.status().rebuilt_tokens > 300
    assert client.ask(messages)[2] == 1
    assert client.ask((*messages, reply, Message("user", "Thanks")))[2] <= SLACK


def test_regenerating_retrying_and_branching_after_a_rebuild(client):
    chance = random.Random(SEED)
    messages = (Message("user", "Hello"),)
    reply, prompt, _ = client.ask(messages)
    moves = ["turn", "loop", "regenerate", "retry", "cut", "edit", "loop", "regenerate", "edit"]
    for number, move in enumerate(chance.sample(moves, len(moves))):
        asked, before, new = Message("user", f"Q{number}"), prompt, 0
        if move == "turn":
            messages = (*messages, reply, asked)
        elif move == "edit":
            last = max(index for index, each in enumerate(messages) if each.role == "user")
            messages = (*messages[:last], asked)
        elif move == "loop":
            messages = (*messages, *tool_step(number))
        limit = {"max_tokens": 9} if move == "cut" else {}
        reply, prompt, computed = client.ask(messages, hang_up=move == "retry", **limit)
        if move == "loop":
            new = len(prompt) - common_prefix(before, prompt)
        assert computed <= new + SLACK, (number, move)
