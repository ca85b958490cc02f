"""Rearranges a conversation into one that the template accepts, losing no text."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import takewhile

from ds4.chat.conversation import Message
from ds4.chat.discovery.capabilities import TemplateCapabilities
from ds4.chat.output.thinking import THINK_TAGS, Style


def arrange(messages: Sequence[Message], capabilities: TemplateCapabilities) -> list[Message]:
    """The same conversation in roles that the template has, and in an order that it takes.

    The result has at most one leading system message. `messages` is left unchanged.
    """
    leading = list(takewhile(lambda message: message.role == "system", messages))
    rest = list(messages[len(leading) :])
    if not capabilities.late_system:
        rest = [replace(each, role="user") if each.role == "system" else each for each in rest]
    if not capabilities.tools.parallel:
        rest = list(_one_call_at_a_time(rest))

    rules = _join(*(message.content for message in leading))
    head = [Message("system", rules)] if leading else []
    if head and not capabilities.system:
        head = []
        if rest and rest[0].role == "user":
            rest[0] = replace(rest[0], content=_join(rules, rest[0].content))
        else:
            rest.insert(0, Message("user", rules))
    if capabilities.alternates:
        rest = _alternating(rest, capabilities.tools.adapter.has_tool_role)
    return head + rest


def split_inline_reasoning(message: Message, style: Style) -> Message:
    """A copy in which a thought in tags at the start of the content has become the reasoning."""
    if message.role == "assistant":
        content = message.content.lstrip()
        for tags in (style, THINK_TAGS):
            if content.startswith(tags.open):
                thought, closed, answer = content[len(tags.open) :].partition(tags.close)
                reasoning = message.reasoning or (thought.strip() if closed else thought.lstrip())
                return replace(message, reasoning=reasoning, content=answer.lstrip())
    return message


def _one_call_at_a_time(messages: Sequence[Message]) -> Iterator[Message]:
    """Splits a turn with several calls into one turn for each, followed by its result."""
    index = 0
    while index < len(messages):
        message = messages[index]
        index += 1
        if len(message.tool_calls) < 2:
            yield message
            continue
        results = []
        while index < len(messages) and messages[index].role == "tool":
            results.append(messages[index])
            index += 1
        ranks = {call.id: rank for rank, call in enumerate(message.tool_calls)}
        results.sort(key=lambda result: ranks.get(result.tool_call_id or "", len(ranks)))
        for rank, call in enumerate(message.tool_calls):
            yield replace(message if rank == 0 else Message("assistant"), tool_calls=(call,))
            yield from results[rank : rank + 1]
        yield from results[len(message.tool_calls) :]


def _alternating(messages: Sequence[Message], has_tool_role: bool) -> list[Message]:
    """Joins neighbours of one side, drops empty answers, and makes the user speak first."""
    runs: list[list[Message]] = []
    for message in messages:
        last = runs[-1][-1] if runs else None
        if message.role == "assistant" and not message.content and not message.tool_calls:
            continue
        if last is None and message.role == "assistant":
            runs += [[Message("user")], [message]]
        elif last and _same_turn(last, message, has_tool_role):
            runs[-1].append(message)
        else:
            runs.append([message])
    return [
        replace(
            run[0], content=_join(*(each.content for each in run)), tool_calls=run[-1].tool_calls
        )
        for run in runs
    ]


def _same_turn(last: Message, message: Message, has_tool_role: bool) -> bool:
    if message.role == "user":
        # Without the role, the adapter joins the two, with the user's text outside the result.
        return last.role == "user" or (last.role == "tool" and has_tool_role)
    return message.role == last.role == "assistant" and not last.tool_calls


def _join(*texts: str) -> str:
    return "\n\n".join(text for text in texts if text)
