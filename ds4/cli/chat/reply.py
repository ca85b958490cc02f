"""One reply, shown as it is generated."""

from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from queue import SimpleQueue

from ds4.chat.output.deltas import Reasoning, Text
from ds4.cli.chat.backend import Backend
from ds4.cli.chat.screen import Screen
from ds4.interrupts import on_interrupt
from ds4.service.events import Event, Failed, Finished, Output, Progress, Started
from ds4.service.requests import ChatRequest


@dataclass
class ShownReply:
    """The part of a reply that reached the screen."""

    answer: str = ""
    began: bool = False
    interrupted: bool = False


def stream_reply(
    backend: Backend, request: ChatRequest, screen: Screen, is_impatient: Callable[[], bool] = bool
) -> ShownReply:
    """`is_impatient` is asked while the model thinks. True closes the thought."""
    reply = ShownReply()
    inbox: SimpleQueue[Event | None] = SimpleQueue()

    # A KeyboardInterrupt could come between `submit` and `closing`, and leave the request running.
    def interrupt() -> None:
        reply.interrupted = True
        inbox.put(None)

    def on_thought() -> None:
        if is_impatient():
            running.answer_now()

    with on_interrupt(interrupt), closing(backend.submit(request, inbox.put)) as running:
        try:
            finished = _show(inbox, reply, screen, on_thought)
        finally:
            screen.end_reply()
    if finished is not None:
        _report(finished, backend.context, screen)
    return reply


def _show(
    inbox: SimpleQueue[Event | None],
    reply: ShownReply,
    screen: Screen,
    on_thought: Callable[[], None],
) -> Finished | None:
    while not reply.interrupted:
        match event := inbox.get():
            case Started():
                screen.begin_prefill(event.cached_tokens, event.prompt_tokens)
            case Progress():
                screen.prefilled(event.computed_tokens)
            case Output(delta=Reasoning(text)):
                screen.reasoning(text)
                on_thought()
                reply.began = True
            case Output(delta=Text(text)):
                screen.answer(text)
                reply.began = True
                reply.answer += text
            case Failed():
                raise event.error
            case Finished():
                return event
    return None


def _report(finished: Finished, context: int | None, screen: Screen) -> None:
    usage, timings = finished.usage, finished.timings
    generated = usage.completion_tokens
    if finished.reason == "length" and context and usage.prompt_tokens + generated >= context:
        screen.warn(f"The reply was cut short: the context of {context} tokens is full.")
    elif finished.reason == "length":
        screen.warn(f"The reply was cut short by --tokens {generated}.")
    figures = f"{usage.prompt_tokens} prompt tokens ({usage.cached_tokens} cached)"
    figures += f", first token in {timings.queue_seconds + timings.prefill_seconds:.2f} s"
    figures += f", {generated} generated"
    if generated > 1 and timings.decode_seconds:
        figures += f" at {(generated - 1) / timings.decode_seconds:.1f} tok/s"
    screen.note(f"[{figures}]")
