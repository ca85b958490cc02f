"""Supplies what a template lacks for tools: their list, the calls, or a role for results."""

import json
from collections.abc import Sequence
from dataclasses import dataclass

from ds4.chat.output.thinking import Thinker
from ds4.chat.prompt.template import Entry
from ds4.chat.tools.base import CallFormat
from ds4.chat.tools.headed import HeadedCalls
from ds4.chat.tools.objects import ObjectCalls
from ds4.chat.tools.python import PythonCalls

_THOUGHT_END = "\ufdd1end\ufdd1"
"""Stands for a thought's closing marker, at which many templates cut a message.

No message can hold it, because escaping rewrites its brackets.
"""
_GUIDE = "## Tools\n\nYou can call these tools:\n\n{tools}\n\nWrite calls in this form:\n\n{call}"
# The tags around results go unnamed, because small models that see them invent a result.
_ABOUT_RESULTS = (
    "\n\nEnd your message after the calls, and you will get their results. "
    "If you need no tool, answer in plain text."
)


@dataclass(frozen=True, kw_only=True)
class CallWriter:
    """Turns a tool loop into ordinary messages, for a template that never writes a call."""

    format: CallFormat
    thinker: Thinker | None
    """None if the template writes a message's reasoning itself."""
    has_tool_role: bool
    """Without one, results are the user's messages."""

    def rewrite(self, messages: Sequence[Entry], *, think: bool) -> list[Entry]:
        """Thoughts are kept in the loop that is still open, so that its cache is reused whole."""
        users = [index for index, message in enumerate(messages) if message["role"] == "user"]
        last_user = max(users, default=-1)
        rewritten: list[Entry] = []
        after_result = False
        for index, message in enumerate(messages):
            is_result = message["role"] == "tool" and not self.has_tool_role
            if is_result:
                text = f"<tool_response>\n{message['content']}\n</tool_response>"
                message = {"role": "user", "content": text}
            elif message.get("tool_calls"):
                thought = self._thought(message, think) if index > last_user else ""
                message = self._with_calls(message, thought)
            if after_result and message["role"] == "user":
                rewritten[-1] = _appended(rewritten[-1], message["content"], "\n")
            else:
                rewritten.append(message)
            after_result = is_result
        return rewritten

    def write_calls(self, calls: Sequence[Entry]) -> str:
        format = self.format
        bodies = (format.write_call(**call["function"], id=call["id"]) for call in calls)
        closed = format.separator.join(format.open + body + format.close for body in bodies)
        return format.section_open + closed + format.section_close

    def _with_calls(self, message: Entry, thought: str) -> Entry:
        turn = _appended(message, self.write_calls(message["tool_calls"]), "\n")
        del turn["tool_calls"]
        if thought:
            turn["content"] = thought + turn["content"]
        return turn

    def _thought(self, message: Entry, think: bool) -> str:
        """The thought as the model saw it, with both markers."""
        thinker = self.thinker
        if thinker is None or thinker.style is None:
            return ""
        style, reasoning = thinker.style, message.get("reasoning_content", "")
        end = style.end(may_call=True).replace(style.close, _THOUGHT_END)
        if think:
            return f"{thinker.prompt_opener or style.open}{reasoning}{end}" if reasoning else ""
        # Where the template has no switch, ds4 ended the prompt with an empty thought.
        was_closed = thinker.thinks and not thinker.has_switch
        return (thinker.prompt_opener or style.open) + end if was_closed else ""


@dataclass(frozen=True, kw_only=True)
class ToolAdapter:
    """Stands between escaped entries and the template. It changes none of its arguments."""

    format: CallFormat
    lists_tools: bool
    lists_only_in_system: bool
    """The template lists tools only if the chat has a system message."""
    has_system_role: bool
    writer: CallWriter | None
    """None if the template writes calls itself."""

    @property
    def has_tool_role(self) -> bool:
        return self.writer is None or self.writer.has_tool_role

    def adapt(
        self, messages: Sequence[Entry], tools: Sequence[Entry], *, think: bool
    ) -> tuple[list[Entry], Sequence[Entry]]:
        """The messages and tools to render. Pass the rendered text through `restore`."""
        messages = self.writer.rewrite(messages, think=think) if self.writer else list(messages)
        if not tools or (self.lists_tools and not self.lists_only_in_system):
            return messages, tools
        role = "system" if self.has_system_role else "user"
        if not messages or messages[0]["role"] != role:
            messages.insert(0, {"role": role, "content": ""})
        if self.lists_tools:
            return messages, tools
        if self.has_system_role:
            messages[0] = _appended(messages[0], self._guide(tools), "\n\n")
        else:  # The guide goes first, so that chats with the same tools share a prefix.
            guide = {"role": role, "content": self._guide(tools)}
            messages[0] = _appended(guide, messages[0]["content"], "\n\n")
        return messages, () if self.writer else tools

    def restore(self, text: str) -> str:
        style = self.writer and self.writer.thinker and self.writer.thinker.style
        return text.replace(_THOUGHT_END, style.close) if style else text

    def _guide(self, tools: Sequence[Entry]) -> str:
        listing = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
        example = self.format.example("tool_name", "parameter", "value", "0" * 9)
        guide = _GUIDE.format(tools=listing, call=example)
        return guide if self.has_tool_role else guide + _ABOUT_RESULTS


def can_write(format: CallFormat) -> bool:
    """Whether a `CallWriter` can write any arguments in this format."""
    return isinstance(format, ObjectCalls | HeadedCalls | PythonCalls)


def _appended(message: Entry, text: str, gap: str) -> Entry:
    """A copy of the message with more text. `gap` goes between two texts that are not empty."""
    content = message["content"] or ""
    if isinstance(content, list):
        return {**message, "content": [*content, {"type": "text", "text": text}]}
    return {**message, "content": gap.join(filter(None, (content, text)))}
