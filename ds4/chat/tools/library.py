"""Any other format that mlx-lm can parse. Its calls arrive whole, and cannot be constrained."""

import json
from dataclasses import dataclass
from typing import Self

from ds4.chat.grammar.lark import Grammar, Schema
from ds4.chat.output.scanner import Markers, Reading
from ds4.chat.tokenizer import CallParser
from ds4.chat.tools.base import CallFormat, CallSite
from ds4.errors import RequestError


@dataclass(frozen=True, kw_only=True)
class LibraryCalls(CallFormat):
    parser: CallParser

    @classmethod
    def around(cls, parser: CallParser) -> Self:
        return cls(open=parser.start, close=parser.end, parser=parser)

    def signature(self, name: str, key: str, value: str, id: str) -> str:
        return self.open

    def history_id(self, id: str, name: str, ordinal: int) -> str:
        return id[-9:].rjust(9, "0")  # Older Mistral templates insist on this length.

    def write_call(self, name: str, key: str, value: str, id: str) -> str:
        return ""

    def call_rule(self, grammar: Grammar, name: str, parameters: Schema) -> str:
        raise RequestError(
            "this model's tool calls cannot be constrained: use tool_choice auto, "
            "without strict tools or a response format",
            "tools",
        )

    def read_call(self, site: CallSite) -> Reading[bool]:
        parts: list[str] = []
        closed = yield from site.scanner.until(Markers(self.close), parts.append)
        if not closed and site.scanner.cut:
            return False
        tools = [
            {"type": "function", "function": {"name": tool.name, "parameters": tool.parameters}}
            for tool in site.reply.tools.values()
        ]
        try:
            parsed = self.parser.parse("".join(parts), tools)
            calls = [
                (str(call["name"]), json.dumps(call.get("arguments", {}), allow_nan=False))
                for call in (parsed if isinstance(parsed, list) else [parsed])
            ]
        except Exception:  # Each parser fails in its own way on text that is no call.
            return False
        for name, arguments in calls:
            site.reply.start_call(name)
            site.reply.add_arguments(arguments)
            site.reply.end_call()
        return bool(calls)
