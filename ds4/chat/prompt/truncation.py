"""Drops the oldest turns of a chat that does not fit the context."""

import json
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import accumulate, takewhile

from ds4.chat.conversation import Chat, Image, Message

_FRAMING_TOKENS = 4
"""About the least that a template puts around a message."""


def shortened(chat: Chat, most_tokens: int, count: Callable[[str | Image], int]) -> Iterator[Chat]:
    """Yields ever shorter versions of a chat, from the first that might fit in `most_tokens`.

    `count` gives a part's tokens. System messages and the user's last message always stay, and
    so does a call with its results. The last version yielded is the shortest there is.

    Every drop makes the model read the whole prompt again. So each version drops half of what
    the context has for turns, measured from the chat's start. A chat that has grown by a turn is
    then usually cut in the same place as before, and its cache still holds.
    """
    messages = chat.messages
    leading = list(takewhile(lambda message: message.role == "system", messages))
    fixed = sum(count(part) for message in leading for part in message.parts())
    fixed += sum(count(tool.description + json.dumps(tool.parameters)) for tool in chat.tools)
    free_tokens = max(most_tokens - fixed, 2)
    offsets = list(accumulate((_size(message, count) for message in messages), initial=0))
    cuts = cut_points(chat)
    steps_dropped = 0
    for cut in cuts:
        steps = offsets[cut] // (free_tokens // 2)
        might_fit = offsets[-1] - offsets[cut] <= free_tokens
        if (steps > steps_dropped and might_fit) or cut == cuts[-1]:
            yield replace(chat, messages=_from(messages, cut))
        steps_dropped = steps


def cut_points(chat: Chat) -> list[int]:
    """The indices of the messages at which a shortened chat may go on."""
    messages = chat.messages
    leading = len(list(takewhile(lambda message: message.role == "system", messages)))
    return [
        index
        for index in range(leading + 1, len(messages))
        if messages[index].role == "user"
        or (messages[index].role == "assistant" and messages[index - 1].role == "tool")
    ]


def _size(message: Message, count: Callable[[str | Image], int]) -> int:
    """A low estimate of what dropping a message saves, in tokens.

    Reasoning is left out, because a client may stop sending it and the cuts would then move.
    """
    if message.role == "system":
        return 0
    return (
        _FRAMING_TOKENS
        + sum(map(count, message.parts()))
        + sum(count(call.arguments) for call in message.tool_calls)
    )


def _from(messages: tuple[Message, ...], cut: int) -> tuple[Message, ...]:
    """A cut inside a tool loop keeps the user's message that began the loop."""
    dropped = messages[:cut]
    kept = [message for message in dropped if message.role == "system"]
    if messages[cut].role != "user":
        kept += [message for message in dropped if message.role == "user"][-1:]
    return (*kept, *messages[cut:])
