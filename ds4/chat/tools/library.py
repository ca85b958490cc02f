"""Any other format that mlx-lm can parse. Its calls arrive whole, and cannot be constrained."""

import json
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

from ds4.chat.grammar.lark import Grammar, Schema, properties
from ds4.chat.output.scanner import Markers, Reading
from ds4.chat.tokenizer import CallParser
from ds4.chat.tools.base import CallFormat
from ds4.chat.tools.reading.bare_values import BareValue
from ds4.chat.tools.reading.notation import escape
from ds4.chat.tools.reading.site import CallSite
from ds4.chat.tools.schemas import parameter_types
from ds4.errors import RequestError

_TAG = re.compile(r"<[^<>\n]*>|\[[A-Z_]+\]")
_TAG_NAME = re.compile(r"</?([^\s<>=]{4,})")
_ESCAPE = re.compile(r"\\(?:u[0-9a-fA-F]{4}|.)")
_KEY = re.compile(r"[\w.$@-]+")
_WORD = re.compile(r"\w+")
# Kimi K3 writes its tags' names and attributes between two tokens.
_SPLIT_TAG = re.compile(r"<\|(?:open|close)\|>[^<>]*<\|sep\|>")
_SYNTAX = frozenset(
    ["call", "name", "arguments", "parameters", "type", "function", "none", "cdata"]
)


@dataclass(frozen=True, kw_only=True)
class LibraryCalls(CallFormat):
    parser: CallParser

    @classmethod
    def around(cls, parser: CallParser) -> Self:
        return cls(open=parser.start, close=parser.end, parser=parser)

    @cached_property
    def opening(self) -> tuple[str, ...]:
        return (self.open,)

    @cached_property
    def closing(self) -> tuple[str, ...]:
        return (self.close,) if self.close else ()

    def history_id(self, id: str, name: str, ordinal: int) -> str:
        return id[-9:].rjust(9, "0")  # Older Mistral templates insist on this length.

    def write_call(self, name: str, arguments: Mapping[str, object], id: str) -> str:
        return ""

    def call_rule(self, grammar: Grammar, name: str, parameters: Schema) -> str:
        raise RequestError(
            "this model's tool calls cannot be constrained: use tool_choice auto, "
            "without strict tools or a response format",
            "tools",
        )

    def read_call(self, site: CallSite) -> Reading[bool]:
        scanner, parts = site.scanner, list[str]()
        closed = yield from scanner.until(Markers(self.close or self.open), parts.append)
        if not closed and scanner.cut:
            return False
        scanner.seek(scanner.offset - len(closed or ""))
        text = "".join(parts)
        tools = [
            {"type": "function", "function": {"name": tool.name, "parameters": tool.parameters}}
            for tool in site.builder.tools.values()
        ]
        try:
            parsed = self.parser.parse(text, tools)
            calls = [
                _checked(call, site) for call in (parsed if isinstance(parsed, list) else [parsed])
            ]
            if not _is_faithful(parsed, text):
                return False
        except Exception:  # Each parser fails in its own way on text that is no call.
            return False
        for name, arguments in calls:
            site.builder.add_call(name, arguments)
        return bool(calls)


def _checked(call: Mapping[str, Any], site: CallSite) -> tuple[str, str]:
    """A parsed call's name and JSON arguments. Raises ValueError if a slip has garbled it."""
    name = site.tool_name(call["name"])
    if name is None or not call.keys() <= {"name", "arguments", "id", "type"}:
        raise ValueError("the text is no call")
    parameters, members = site.parameters(name), []
    for key, value in call.get("arguments", {}).items():
        if key not in properties(parameters) and not _KEY.fullmatch(key):
            raise ValueError("a key holds markup")
        parts = [f'"{escape(key)}": ']
        if isinstance(value, str) and "string" not in (
            parameter_types(parameters, key) or ["string"]
        ):
            # The parsers leave a value that they cannot convert as a string.
            bare = BareValue(parameters, key, parts.append, says_string=False)
            bare.write(value)
            bare.end()
        else:
            parts.append(json.dumps(value, allow_nan=False))
        members.append("".join(parts))
    return name, f"{{{', '.join(members)}}}"


def _is_faithful(parsed: object, text: str) -> bool:
    """Whether a parser's result has all the words of the text, and none of its markup.

    mlx-lm's parsers skip what they cannot match, and run on past a missing tag.
    """
    kept = " ".join(_scalars(parsed))
    tags_kept, tags_written = (Counter(_TAG_NAME.findall(each)) for each in (kept, text))
    if any(count < tags_written[name] for name, count in tags_kept.items()):
        return False
    written = _TAG.sub(" ", _SPLIT_TAG.sub(" ", text))
    forms = (kept, json.dumps(kept), json.dumps(kept, ensure_ascii=False))
    known = _SYNTAX.union(*map(_words, forms))
    return all(word in known or not word.strip("0") for word in _words(written))


def _words(text: str) -> set[str]:
    return set(_WORD.findall(_ESCAPE.sub(" ", text).lower()))


def _scalars(value: object) -> Iterator[str]:
    if isinstance(value, dict | list | tuple):
        for item in value.items() if isinstance(value, dict) else value:
            yield from _scalars(item)
    else:
        yield value if isinstance(value, str) else json.dumps(value)
