"""Turns messages and tools into the escaped dictionaries that a template takes."""

import json
import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from pydantic_core import from_json

from ds4.chat.conversation import Message, Tool
from ds4.chat.discovery.capabilities import TemplateCapabilities
from ds4.chat.discovery.tools import ToolCapabilities
from ds4.chat.prompt.escaping import Escaper
from ds4.chat.prompt.replay import CallMemory, Replay, placeholder
from ds4.chat.prompt.template import Entry
from ds4.chat.tokenizer import whole_characters
from ds4.chat.tools.base import CallFormat

_TEXT_MARK = re.compile(placeholder(0, "text").replace("0", "[0-9]+"))
_DEEPEST_ARGUMENTS = 64
"""Templates recurse into arguments. Deeper ones, from a model stuck on "[", stay text."""


def tool_entry(tool: Tool) -> Entry:
    parameters = tool.parameters or {"type": "object", "properties": {}}
    function = {"name": tool.name, "description": tool.description, "parameters": parameters}
    return {"type": "function", "function": function}


class Entries:
    """The messages of one conversation, in order."""

    def __init__(
        self, capabilities: TemplateCapabilities, escaper: Escaper, memory: CallMemory | None
    ) -> None:
        self._capabilities, self._escaper, self._memory = capabilities, escaper, memory
        self._call_count = 0
        self._calls: dict[str | None, Entry] = {}
        self.replays: list[Replay] = []
        """What to put in place of each placeholder."""
        self.lost_texts: list[str] = []
        """Texts beside calls that the template would not write. See `insert_texts`."""

    def convert(self, messages: Iterable[Message]) -> list[Entry]:
        return [self._entry(message) for message in messages]

    def sequel(self) -> "Entries":
        """Converts messages that might come next, with this conversation's call ids."""
        sequel = Entries(self._capabilities, self._escaper, None)
        sequel._call_count, sequel._calls = self._call_count, dict(self._calls)
        return sequel

    def _entry(self, message: Message) -> Entry:
        escape = self._escaper.escape
        if message.tool_calls:
            return self._calling(message, self._capabilities.tools)
        entry: Entry = {"role": message.role, "content": escape(message.content)}
        if message.name:
            entry["name"] = escape(message.name)
        if message.role == "tool":
            id = message.tool_call_id or ""
            if call := self._calls.get(id):
                entry.update(tool_call_id=call["id"], name=call["function"]["name"])
            else:
                format, name = self._capabilities.tools.format, message.name or ""
                entry["tool_call_id"] = escape(format.history_id(id, name, self._call_count))
        if message.role == "assistant" and message.reasoning:
            self._add_reasoning(entry, escape(message.reasoning))
        return entry

    def _calling(self, message: Message, capabilities: ToolCapabilities) -> Entry:
        escape = self._escaper.escape
        replay = self._memory.recall(message) if self._memory else None
        name_mark = ""
        if not capabilities.text_with_calls and not capabilities.reasoning_with_calls:
            if message.content:
                name_mark = placeholder(len(self.lost_texts), "text")
                self.lost_texts.append(escape(message.content))
            message = replace(message, content="")
        elif not capabilities.text_with_calls:
            thoughts = filter(None, (message.reasoning, message.content))
            message = replace(message, content="", reasoning="\n\n".join(thoughts))

        number = len(self.replays)
        reasoning = escape(message.reasoning or "")
        if replay:
            self.replays.append(replay)
            reasoning = placeholder(number, "thought") if replay.from_thought else reasoning
        calls: list[Entry] = []
        for rank, call in enumerate(message.tool_calls):
            if replay:
                first = placeholder(number, "first") if rank == 0 else ""
                last = placeholder(number, "last") if rank == len(message.tool_calls) - 1 else ""
                arguments: Any = {"_": first + last}
            else:
                arguments = self._escaper.escape_all(_parse_arguments(call.arguments))
            if capabilities.arguments_as_text:
                arguments = json.dumps(arguments, ensure_ascii=False)
            id = capabilities.format.history_id(call.id, call.name, self._call_count)
            function = {"name": escape(call.name), "arguments": arguments}
            calls.append({"id": escape(id), "type": "function", "function": function})
            self._calls[call.id] = calls[-1]
            self._call_count += 1

        if name_mark:  # Results take the call's name, so only a copy is marked.
            function = calls[0]["function"]
            calls[0] = {**calls[0], "function": {**function, "name": name_mark + function["name"]}}

        content = escape(message.content) or capabilities.no_text
        entry = {"role": "assistant", "content": content, "tool_calls": calls}
        if reasoning:
            self._add_reasoning(entry, reasoning)
        return entry

    def _add_reasoning(self, entry: Entry, reasoning: str) -> None:
        if self._capabilities.reasoning_in_parts:
            entry["content"] = [
                {"type": "thinking", "thinking": reasoning},
                {"type": "text", "text": entry["content"] or ""},
            ]
        else:
            entry.update(reasoning_content=reasoning, reasoning=reasoning, thinking=reasoning)


def insert_texts(rendered: str, texts: Sequence[str], format: CallFormat) -> str:
    """Puts each of `Entries.lost_texts` before its turn's calls, where a model writes it."""
    parts, cursor = [], 0
    for number, text in enumerate(texts):
        mark = placeholder(number, "text")
        if (name := rendered.find(mark, cursor)) < 0:
            continue
        start = format.calls_start(rendered, cursor, name)
        call = rendered.rfind(format.open, cursor, name) if format.open else -1
        # A template may open a section of calls in the first such turn only.
        if start < 0 or (call >= 0 and format.open in rendered[start:call]):
            start = call if call >= 0 else name
        gap = "\n" if rendered.endswith("\n", 0, start) else ""
        parts += [rendered[cursor:start], text, gap, rendered[start:name]]
        cursor = name + len(mark)
    return _TEXT_MARK.sub("", "".join([*parts, rendered[cursor:]])) if texts else rendered


def _parse_arguments(text: str) -> dict[str, Any]:
    """Arguments that a token limit cut keep as much as they had."""
    try:
        value = json.loads(text)
    except RecursionError:
        value = text
    except ValueError:
        try:
            value = from_json(whole_characters(text), allow_partial="trailing-strings")
        except ValueError:
            value = text.strip() or {}
    if _is_deeper(value, _DEEPEST_ARGUMENTS):
        value = text
    return value if isinstance(value, dict) else {"arguments": value}


def _is_deeper(value: object, levels: int) -> bool:
    if not isinstance(value, dict | list):
        return False
    items = value.values() if isinstance(value, dict) else value
    return levels == 0 or any(_is_deeper(item, levels - 1) for item in items)
