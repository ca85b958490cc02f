"""Rewrites a valid chat that the template raises on, or would leave text out of.

Templates are written for chats that begin with the user and answer each call, and for simple
schemas. Each repair keeps all text, and is used only if the template needs it.
"""

import hashlib
import json
import threading
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import takewhile
from typing import Any

from cachetools import LRUCache, cached

from ds4.chat.conversation import Message, Tool
from ds4.chat.discovery import probes
from ds4.chat.discovery.capabilities import TemplateCapabilities
from ds4.chat.prompt.entries import tool_entry
from ds4.chat.prompt.roles import arrange
from ds4.chat.prompt.template import Template

_JSON_TYPES = {bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}
_MOST_TOOLS = 4096


class Repairs:
    """Safe to use from several threads."""

    def __init__(self, template: Template, capabilities: TemplateCapabilities) -> None:
        self._template, self._capabilities = template, capabilities
        verdicts = LRUCache[bytes, bool](_MOST_TOOLS)
        self._accepts = cached(verdicts, _digest, threading.Lock())(self._renders)

        def keeps(text: str, *messages: dict[str, Any]) -> bool:
            adapt = capabilities.tools.adapter.adapt
            return all(
                text in template.probe(*adapt(messages, tools, think=True))
                for tools in ([], [probes.TOOL])
            )

        self._needs_user = capabilities.system and not keeps(probes.RULES, probes.system())
        self._system_needs_user_last = capabilities.system and not keeps(
            probes.RULES, probes.system(), probes.user(), probes.assistant()
        )
        self._needs_call = not keeps(probes.RESULT, probes.user(), probes.result("probe0001"))

    def attempts(
        self, messages: Sequence[Message], tools: Sequence[Tool], *, user_last: bool
    ) -> Iterator[tuple[list[Message], Sequence[Tool]]]:
        """Yields arranged messages with their tools: first the chat itself, then plainer ones.

        `user_last` says whether a user's message will end what is rendered.
        """
        capabilities = self._capabilities
        if self._system_needs_user_last and not user_last:
            capabilities = replace(capabilities, system=False)
        if self._needs_call:
            messages = list(_without_stray_results(messages))
        if self._needs_user and all(message.role != "user" for message in messages):
            messages = _with_user_first(messages)
        yield arrange(messages, capabilities), tools

        plain = [tool if self._accepts(tool) else _with_plain_schema(tool) for tool in tools]
        if plain != list(tools):
            yield arrange(messages, capabilities), plain

        regular = _with_user_first(list(_with_all_results(_without_stray_results(messages))))
        strict = replace(capabilities, alternates=True, late_system=False)
        yield arrange(regular, strict), plain
        yield arrange([_as_text(message) for message in regular], strict), plain

    def _renders(self, tool: Tool) -> bool:
        adapt = self._capabilities.tools.adapter.adapt
        return bool(self._template.probe(*adapt([probes.user()], [tool_entry(tool)], think=True)))


def _digest(tool: Tool) -> bytes:
    return hashlib.sha256(ascii(tool_entry(tool)).encode()).digest()


def _with_user_first(messages: Sequence[Message]) -> list[Message]:
    """Adds an empty user message after the system's, unless one is there."""
    leading = list(takewhile(lambda message: message.role == "system", messages))
    rest = list(messages[len(leading) :])
    return leading + ([] if rest and rest[0].role == "user" else [Message("user")]) + rest


def _without_stray_results(messages: Sequence[Message]) -> Iterator[Message]:
    """A result that follows no call becomes the user's message."""
    in_step = False
    for message in messages:
        is_result = message.role == "tool"
        in_step = bool(message.tool_calls) or (in_step and message.role in ("tool", "system"))
        yield Message("user", message.content) if is_result and not in_step else message


def _with_all_results(messages: Iterator[Message]) -> Iterator[Message]:
    """A call that the user interrupted gets an empty result."""
    missing: list[Message] = []
    for message in messages:
        if message.role == "tool":
            others = [each for each in missing if each.tool_call_id != message.tool_call_id]
            missing = others if len(others) < len(missing) else missing[1:]
        else:
            yield from missing
            missing = [Message("tool", tool_call_id=call.id) for call in message.tool_calls]
        yield message
    yield from missing


def _as_text(message: Message) -> Message:
    """A call or a result as an ordinary message."""
    if message.role == "tool":
        return Message("user", message.content)
    calls = [f"{call.name}({call.arguments})" for call in message.tool_calls]
    return replace(message, content="\n".join([message.content, *calls]).strip(), tool_calls=())


def _with_plain_schema(tool: Tool) -> Tool:
    """Each parameter gets one type and a description, which quotes the rest of its schema.

    Only the prompt changes. Calls are still read and constrained by the schema as it was sent.
    """
    rest = dict(tool.parameters)
    properties, required = rest.pop("properties", None), rest.pop("required", None)
    properties = properties if isinstance(properties, Mapping) else {}
    rest.pop("type", None)
    parameters = {
        "type": "object",
        "properties": {name: _plain_parameter(schema) for name, schema in properties.items()},
        "required": required if isinstance(required, list) else [],
    }
    return replace(tool, description=_quoting(tool.description, rest), parameters=parameters)


def _plain_parameter(schema: object) -> dict[str, Any]:
    rest = dict(schema) if isinstance(schema, Mapping) else {}
    description = str(rest.pop("description", None) or "")
    kind = rest.get("type")
    if isinstance(kind, str):
        del rest["type"]
    elif isinstance(kind, list) and kind:
        kind = next((each for each in kind if each != "null"), "string")
    else:
        choices = rest.get("enum")
        example = choices[0] if isinstance(choices, list) and choices else rest.get("default")
        kind = _JSON_TYPES.get(type(example), "string")
    # Command R's template reads this member of every object.
    members = {"additionalProperties": True} if kind == "object" else {}
    return {"type": str(kind), "description": _quoting(description, rest), **members}


def _quoting(description: str, schema: Mapping[str, Any]) -> str:
    if not schema:
        return description
    return f"{description} Schema: {json.dumps(schema, ensure_ascii=False)}".strip()
