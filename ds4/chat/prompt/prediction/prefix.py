"""Predicts how a conversation's next prompt will start, so that its cache can be built ahead."""

import json
import secrets
from bisect import bisect_right
from collections.abc import Callable
from dataclasses import replace

from ds4.chat.conversation import Chat, Message
from ds4.chat.encoding.encoder import Encoder, Encoding
from ds4.chat.output.thinking import THINK_TAGS
from ds4.chat.prompt.prediction.marks import ODD, results
from ds4.chat.prompt.rendering import Rendering
from ds4.chat.prompt.roles import split_inline_reasoning

_NEXT_TEXTS = ("Z", "\n{")
"""Two next messages. The second merges with the template's text before it, if any text can."""
_SLOT = secrets.token_hex(8)
"""Stands for the next message. It is random so that no history holds it."""


def with_reply(chat: Chat, reply: Message) -> Chat:
    """The history that the client will send back."""
    history = chat.messages
    if chat.continue_last:
        history, written = history[:-1], split_inline_reasoning(history[-1], THINK_TAGS)
        reasoning = (written.reasoning or "") + (reply.reasoning or "")
        reply = replace(reply, content=written.content + reply.content, reasoning=reasoning)
        reply = replace(reply, images=written.images)
    if not _echoes_reasoning(history, reply):
        reply = replace(reply, reasoning=None)
    return replace(chat, messages=(*history, reply), continue_last=False)


def predict_prefix(rendering: Rendering, encoder: Encoder) -> tuple[Encoding, int]:
    """Returns one possible next prompt, and how many of its tokens any next prompt starts with."""
    text, other = _next_prompts(rendering)
    encoding = encoder.encode(text, "messages", None)
    return encoding, encoder.shared(encoding, other)


def locate_message(
    chat: Chat, position: int, encoder: Encoder, render: Callable[[Chat], str]
) -> int | None:
    """The index of the last message whose text starts at or before a token of the prompt."""
    encoding = encoder.encode(render(chat), "messages", None)
    if not 0 <= position < len(encoding.tokens):
        return None

    def start(index: int) -> int:
        message = chat.messages[index]
        reasoning = ODD if message.role == "assistant" else None
        calls = tuple(replace(call, name=ODD) for call in message.tool_calls)
        other = replace(message, content=ODD, reasoning=reasoning, tool_calls=calls, images=())
        messages = (*chat.messages[:index], other, *chat.messages[index + 1 :])
        return encoder.shared(encoding, render(replace(chat, messages=messages)))

    # Each try renders the chat, and most differences are in its last few messages.
    low = max(len(chat.messages) - 4, 0)
    if low and start(low) > position:
        count = bisect_right(range(low), position, key=start)
    else:
        count = bisect_right(range(len(chat.messages)), position, lo=low + bool(low), key=start)
    return count - 1 if count else None


def _next_prompts(rendering: Rendering) -> list[str]:
    """The prompts with each of `_NEXT_TEXTS`, from one rendering where the template allows."""

    def followed_by(text: str) -> str:
        last = rendering.messages[-1]
        return rendering.followed_by(*(results(last, text) or [Message("user", text)]))

    head, slot, tail = followed_by("\t" + _SLOT).partition(_SLOT)
    # What became of the tab shows whether the template keeps, quotes or trims whitespace.
    if not slot:
        return [followed_by(text) for text in _NEXT_TEXTS]
    if head.endswith("\t"):
        return [head[:-1] + text + tail for text in _NEXT_TEXTS]
    if head.endswith("\\t"):
        return [head[:-2] + json.dumps(text)[1:-1] + tail for text in _NEXT_TEXTS]
    return [head + text.strip() + tail for text in _NEXT_TEXTS]


def _echoes_reasoning(history: tuple[Message, ...], reply: Message) -> bool:
    """Goes by the last turn of the same kind, since some clients echo only within tool loops."""
    turns = [message for message in history if message.role == "assistant"]
    alike = [turn for turn in turns if bool(turn.tool_calls) == bool(reply.tool_calls)]
    if not turns:
        return bool(reply.tool_calls)
    return bool(split_inline_reasoning((alike or turns)[-1], THINK_TAGS).reasoning)
