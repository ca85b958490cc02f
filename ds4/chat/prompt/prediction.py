"""Predicts where later prompts will leave this one, by rendering likely sequels."""

from bisect import bisect_right
from collections.abc import Callable
from dataclasses import replace

from ds4.chat.conversation import Chat, Message, ToolCall
from ds4.chat.output.thinking import THINK_TAGS
from ds4.chat.prompt.escaping import Escaper
from ds4.chat.prompt.plan import Prompt
from ds4.chat.prompt.rendering import Rendering
from ds4.chat.prompt.roles import split_inline_reasoning
from ds4.errors import RequestError

_ODD = "§"
"""Text that hardly any real message starts with."""
_SEQUELS = ("Z", "\n{")
"""Two next messages. The second merges with the framing before it, if any text can."""


def find_marks(
    rendering: Rendering,
    escaper: Escaper,
    text: str,
    tokens: list[int],
    *,
    awaits_reply: bool = True,
) -> tuple[int, ...]:
    """The sequels hold no reasoning, which makes them leave the prompt soonest."""
    answer, user = Message("assistant", _ODD), Message("user", _ODD)
    sequels: list[Callable[[], str]] = []
    if rendering.tools or any(message.role == "system" for message in rendering.messages[:1]):
        sequels.append(lambda: rendering.restarted_with(user))
    if awaits_reply or rendering.messages[-1].tool_calls:
        results = [] if awaits_reply else _results(rendering.messages[-1], _ODD)
        sequels.append(lambda: rendering.followed_by(*results, answer, user))
    if awaits_reply and rendering.may_call:
        call = Message("assistant", tool_calls=(ToolCall("0" * 9, rendering.tools[0].name, "{}"),))
        sequels.append(lambda: rendering.followed_by(call, *_results(call, _ODD)))

    marks = set()
    for sequel in sequels:
        try:
            marks.add(escaper.shared(tokens, text, sequel()))
        except RequestError:
            continue
    return tuple(sorted(marks - {0}))


def with_reply(chat: Chat, reply: Message) -> Chat:
    """The history that the client will send back."""
    history = chat.messages
    if chat.continue_last:
        history, written = history[:-1], split_inline_reasoning(history[-1], THINK_TAGS)
        reasoning = (written.reasoning or "") + (reply.reasoning or "")
        reply = replace(reply, content=written.content + reply.content, reasoning=reasoning)
    if not _echoes_reasoning(history, reply):
        reply = replace(reply, reasoning=None)
    return replace(chat, messages=(*history, reply), continue_last=False)


def predict_prefix(rendering: Rendering, escaper: Escaper) -> Prompt:
    """What every prompt that continues the rendering's messages starts with."""
    last = rendering.messages[-1]
    text, other = (
        rendering.followed_by(*(_results(last, sequel) or [Message("user", sequel)]))
        for sequel in _SEQUELS
    )
    tokens = escaper.encode(text)
    length = escaper.shared(tokens, text, other)
    marks = find_marks(rendering, escaper, text, tokens, awaits_reply=False)
    prefix = tokens[:length]
    return Prompt(prefix, escaper.decode(prefix), tuple(mark for mark in marks if mark <= length))


def locate_message(
    chat: Chat, position: int, escaper: Escaper, render: Callable[[Chat], str]
) -> int | None:
    """The last message whose text starts at or before a token."""
    text = render(chat)
    tokens = escaper.encode(text)
    if not 0 <= position < len(tokens):
        return None

    def start(index: int) -> int:
        message = chat.messages[index]
        reasoning = _ODD if message.role == "assistant" else None
        calls = tuple(replace(call, name=_ODD) for call in message.tool_calls)
        other = replace(message, content=_ODD, reasoning=reasoning, tool_calls=calls)
        messages = (*chat.messages[:index], other, *chat.messages[index + 1 :])
        return escaper.shared(tokens, text, render(replace(chat, messages=messages)))

    count = bisect_right(range(len(chat.messages)), position, key=start)
    return count - 1 if count else None


def _results(turn: Message, text: str) -> list[Message]:
    return [Message("tool", text, tool_call_id=call.id, name=call.name) for call in turn.tool_calls]


def _echoes_reasoning(history: tuple[Message, ...], reply: Message) -> bool:
    """Goes by the last turn of the same kind, since some clients echo only within tool loops."""
    turns = [message for message in history if message.role == "assistant"]
    alike = [turn for turn in turns if bool(turn.tool_calls) == bool(reply.tool_calls)]
    if not turns:
        return bool(reply.tool_calls)
    return bool(split_inline_reasoning((alike or turns)[-1], THINK_TAGS).reasoning)
