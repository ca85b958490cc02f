"""Gives calls their ids back, since most Ollama clients drop them.

A call is put into later prompts as it was sampled only if its id is known, and some templates
need ids to pair results with calls.
"""

import hashlib
import json
import threading
from collections.abc import Iterable, Iterator
from dataclasses import replace

from cachetools import LRUCache

from ds4.chat.conversation import Message, ToolCall
from ds4.chat.prompt.replay import call_meaning


class CallIds:
    """Safe to use from several threads."""

    def __init__(self, capacity: int = 4096) -> None:
        self._ids = LRUCache[str, str](capacity)
        self._lock = threading.Lock()

    def remember(self, history: Iterable[Message], reply: Message) -> None:
        if not reply.tool_calls:
            return
        *_, (_, keys) = _keyed([*history, reply])
        with self._lock:
            self._ids.update(zip(keys, (call.id for call in reply.tool_calls), strict=True))

    def restore(self, messages: Iterable[Message]) -> Iterator[Message]:
        """The messages, with an id on every call and on every result that answers one."""
        unanswered: list[ToolCall] = []
        for message, keys in _keyed(messages):
            if message.role == "tool":
                call_id = message.tool_call_id or _take_call(unanswered, message.name)
                yield replace(message, tool_call_id=call_id)
                continue
            # A made-up id has nine characters because Mistral's templates take no other.
            with self._lock:
                unanswered = [
                    replace(call, id=call.id or self._ids.get(key, key[:9]))
                    for call, key in zip(message.tool_calls, keys, strict=True)
                ]
            yield replace(message, tool_calls=tuple(unanswered))


def _keyed(messages: Iterable[Message]) -> Iterator[tuple[Message, list[str]]]:
    """A call's key covers the conversation so far, so that repeats of one call stay apart."""
    digest = hashlib.sha256()
    for message in messages:
        digest.update(json.dumps([message.role, message.content.strip()]).encode())
        keys = []
        for call in message.tool_calls:
            digest.update(json.dumps(call_meaning(call)).encode())
            keys.append(digest.hexdigest())
        yield message, keys


def _take_call(unanswered: list[ToolCall], name: str | None) -> str | None:
    for index, call in enumerate(unanswered):
        if not name or call.name == name:
            return unanswered.pop(index).id
    return None
