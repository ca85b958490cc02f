"""No response waits for cache work, and the next turn is already prefilled."""

import queue
from dataclasses import replace

import pytest

from ds4.chat.conversation import Message, Thinking
from ds4.engine import engine
from ds4.service.events import Finished, Output
from tests.support.asking import ask, chat_request
from tests.support.script import Script
from tests.support.templates import MODEL_OPENS, PROMPT_OPENS

SYSTEM = Message("system", "You are the parrot of a ship, and you answer as one would.")
FIRST = "What has keys but opens no lock? Take your time over it, please."
SECOND = "And what runs but never walks?"
REPLY_OPENING = "<|im_start|>assistant\n<think>\n"
ENDINGS = {
    "stop": (Script(), None),
    "length": (Script(endless=True), 60),
    "open thinking": (Script(thinking="unclosed"), None),
}


def framed(model, text):
    """The tokens of a user message with its framing, and of the opening of the reply."""
    return len(model.encode(f"<|im_start|>user\n{text}<|im_end|>\n{REPLY_OPENING}"))


@pytest.mark.parametrize("ending", ENDINGS)
def test_nothing_is_forwarded_between_the_last_token_and_the_end_of_the_response(
    serve, tiny_model, architecture, overlap, steps, ending, monkeypatch
):
    monkeypatch.setattr(engine, "_DELIVERY_GRACE", 600)
    script, limit = ENDINGS[ending]
    service = serve(tiny_model(architecture, script=script))
    steps.clear()
    inbox = queue.SimpleQueue()
    handle = service.submit(chat_request(SYSTEM, FIRST, max_tokens=limit), inbox.put)
    while not isinstance(finished := inbox.get(timeout=120), Finished):
        pass
    # The response is still being sent: give the engine every chance to misbehave.
    service._follow_ups.submit(lambda: None).result()
    passed = queue.SimpleQueue()
    for _ in range(3):
        service._engine._mail.put(passed.put)
        passed.get(timeout=120)

    needed = finished.usage.prompt_tokens + finished.usage.completion_tokens - 1
    # Overlapped, the step on the stop token was queued before that token was known.
    assert sum(map(sum, steps)) == needed + (overlap and ending != "length")
    handle.close()
    service.wait_until_idle()
    assert (service.status().rebuilt_tokens > 0) == (ending != "open thinking")


def test_a_rebuild_waits_while_another_response_is_being_sent(serve, tiny_model, monkeypatch):
    monkeypatch.setattr(engine, "_DELIVERY_GRACE", 600)
    service = serve(tiny_model())
    inbox = queue.SimpleQueue()
    slow = service.submit(chat_request(SECOND, max_tokens=2), inbox.put)
    ask(service, FIRST)
    # The engine thread may still be inside the call that ended the reply and queues its follow-up.
    ended = queue.SimpleQueue()
    service._engine.post(ended.put)
    ended.get(timeout=120)
    service._follow_ups.submit(lambda: None).result()
    for _ in range(3):
        passed = queue.SimpleQueue()
        service._engine._mail.put(passed.put)
        passed.get(timeout=120)
    assert (service.status().rebuilds_queued, service.status().rebuilt_tokens) == (1, 0)
    slow.close()
    service.wait_until_idle()
    assert service.status().rebuilt_tokens > 0


@pytest.mark.parametrize("template", [PROMPT_OPENS, MODEL_OPENS], ids=["prompt opens", "model"])
@pytest.mark.parametrize("side_request", [False, True], ids=["quiet", "side request"])
def test_after_a_pause_turn_two_prefills_only_the_new_message(
    serve, tiny_model, architecture, template, side_request
):
    model = tiny_model(architecture, template=template)
    service = serve(model)
    first = ask(service, SYSTEM, FIRST)
    assert first.message.reasoning
    if side_request:
        ask(service, f"Write a title for: {FIRST}")
    service.wait_until_idle()
    history = (SYSTEM, FIRST, replace(first.message, reasoning=None), SECOND)

    second = ask(service, *history)
    assert second.computed <= framed(model, SECOND)
    assert second.started.cache_source == "rebuild"
    cold = ask(serve(model), *history)
    assert (second.ids, second.logprobs) == (cold.ids, pytest.approx(cold.logprobs, abs=1e-3))


def test_a_turn_without_thinking_is_rebuilt_too(serve, tiny_model, architecture):
    model, off = tiny_model(architecture), Thinking(enabled=False)
    service = serve(model)
    first = ask(service, FIRST, thinking=off)
    service.wait_until_idle()
    assert ask(service, FIRST, first.message, SECOND).computed <= framed(model, SECOND)


def test_sent_at_once_it_never_prefills_more_than_lazy(serve, tiny_model, architecture):
    computed = {}
    for mode in ("lazy", "background"):
        service, history = serve(tiny_model(architecture), rebuild=mode), [SYSTEM]
        for number in range(4):
            history.append(f"{SECOND} {number}")
            answer = ask(service, *history)
            history.append(answer.message)
            computed[mode, number] = answer.computed
    assert all(computed["background", number] <= computed["lazy", number] for number in range(4))
    # Lazy redoes the last answer, and nothing before it.
    assert computed["lazy", 1] == computed["lazy", 3] < computed["lazy", 0]


def test_after_a_cut_both_a_continuation_and_a_new_turn_resume_near_the_end(
    serve, tiny_model, architecture
):
    model = tiny_model(architecture, script=Script(endless=True))
    service = serve(model)
    off = Thinking(enabled=False)
    cut = ask(service, SYSTEM, FIRST, max_tokens=40, thinking=off)
    service.wait_until_idle()
    assert cut.finished.reason == "length"

    new_turn = ask(service, SYSTEM, FIRST, cut.message, SECOND, max_tokens=1)
    assert new_turn.computed <= framed(model, SECOND)
    request = chat_request(SYSTEM, FIRST, cut.message, max_tokens=1, thinking=off)
    inbox = queue.SimpleQueue()
    handle = service.submit(
        replace(request, chat=replace(request.chat, continue_last=True)), inbox.put
    )
    started = inbox.get(timeout=120)
    handle.close()
    assert started.prompt_tokens - started.cached_tokens == 1


def test_a_disconnect_rebuilds_nothing_and_keeps_the_prompt(serve, tiny_model, architecture):
    service = serve(tiny_model(architecture, script=Script(thinking="endless")))
    inbox = queue.SimpleQueue()
    handle = service.submit(chat_request(SYSTEM, FIRST), inbox.put)
    while not isinstance(inbox.get(timeout=120), Output):
        pass
    handle.close()
    service.wait_until_idle()
    assert service.status().rebuilt_tokens == 0
    assert ask(service, SYSTEM, FIRST, max_tokens=1).computed == 1


def test_a_new_chat_reuses_the_system_prompt_and_an_edit_the_turns_before_it(
    serve, tiny_model, architecture
):
    model = tiny_model(architecture)
    service = serve(model)
    first = ask(service, SYSTEM, FIRST)
    service.wait_until_idle()
    assert ask(service, SYSTEM, SECOND).started.cached_tokens > len(SYSTEM.content)
    second = ask(service, SYSTEM, FIRST, first.message, SECOND)
    service.wait_until_idle()
    edited = ask(service, SYSTEM, FIRST, first.message, "Never mind.")
    assert edited.computed <= framed(model, "Never mind.")
    service.wait_until_idle()
    third = ask(service, SYSTEM, FIRST, first.message, SECOND, second.message, "Go on.")
    assert third.computed <= framed(model, "Go on.")
