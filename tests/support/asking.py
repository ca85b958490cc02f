"""Sends requests to a Service as an API would, and collects their events."""

import queue
from dataclasses import dataclass

from ds4.chat.conversation import Chat, Message
from ds4.service.events import Failed, Finished, Scored, Started
from ds4.service.requests import ChatRequest, Generation


@dataclass
class Answer:
    """One choice's events."""

    events: list

    @property
    def started(self):
        return next(event for event in self.events if isinstance(event, Started))

    @property
    def finished(self):
        return self.events[-1]

    @property
    def message(self):
        return self.finished.message

    @property
    def computed(self):
        """Prompt tokens that the request had to prefill."""
        return self.started.prompt_tokens - self.started.cached_tokens

    @property
    def ids(self):
        return [event.token.id for event in self.events if isinstance(event, Scored)]

    @property
    def logprobs(self):
        return [event.token.logprob for event in self.events if isinstance(event, Scored)]


def ask_all(service, requests):
    """Submits them together. Returns an Answer for each choice of each."""
    inboxes = [queue.SimpleQueue() for _ in requests]
    handles = [service.submit(r, inbox.put) for r, inbox in zip(requests, inboxes, strict=True)]
    answers = []
    for request, inbox, handle in zip(requests, inboxes, handles, strict=True):
        choices, ended = [Answer([]) for _ in range(request.generation.n)], 0
        while ended < len(choices):
            event = inbox.get(timeout=120)
            if isinstance(event, Failed):
                raise event.error
            choices[event.choice].events.append(event)
            ended += isinstance(event, Finished)
        handle.close()
        answers += choices
    return answers


def chat_request(*messages, thinking=None, **generation):
    """Text stands for a user message."""
    turns = tuple(Message("user", m) if isinstance(m, str) else m for m in messages)
    chat = Chat(turns, **({"thinking": thinking} if thinking else {}))
    return ChatRequest(chat, Generation(**{"logprobs": 0, **generation}))


def ask(service, *messages, **options):
    return ask_all(service, [chat_request(*messages, **options)])[0]
