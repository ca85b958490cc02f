"""Formats whose call is one JSON object, with the name and the arguments as its members."""

import json
from dataclasses import dataclass

from ds4.chat.grammar.lark import Grammar, Schema, quote
from ds4.chat.output.scanner import Reading
from ds4.chat.tools.base import CallFormat, CallSite
from ds4.chat.tools.json_text import read_arguments, read_string
from ds4.chat.tools.schemas import as_object, rooted


@dataclass(frozen=True, kw_only=True)
class ObjectCalls(CallFormat):
    arguments_key: str

    def write_call(self, name: str, key: str, value: str, id: str) -> str:
        return json.dumps({"name": name, self.arguments_key: {key: value}})

    def call_rule(self, grammar: Grammar, name: str, parameters: Schema) -> str:
        head = f'{{"name": {json.dumps(name, ensure_ascii=False)}, "{self.arguments_key}": '
        return grammar.rule(f'{quote(head)} {grammar.json(as_object(parameters))} "}}"')

    def read_call(self, site: CallSite) -> Reading[bool]:
        if not (yield from site.scanner.accept_spaced("{")):
            return False
        return (yield from self._read_members(site))

    def _read_members(self, site: CallSite) -> Reading[bool]:
        scanner, reply = site.scanner, site.reply
        name, early, streamed = None, list[str](), False
        while key := (yield from read_string(scanner)):
            if key == "name" and name is None and not early:
                site.begin(self.open + '{"name"')
            if not (yield from scanner.accept_spaced(":")):
                break
            if key in ("arguments", "parameters") and not streamed:
                if name is not None:
                    reply.start_call(name)
                    streamed = True
                sink = reply.add_arguments if streamed else early.append
                if not (yield from read_arguments(scanner, sink)):
                    return streamed
            elif key not in ("name", "type", "id"):
                break
            elif (value := (yield from read_string(scanner))) and key == "name":
                if not self._is_tool(value, site):
                    break
                name = value
            if not (yield from scanner.accept_spaced(",")):
                break
        closed = yield from scanner.accept_spaced("}")
        if not streamed:
            if name is None or not closed:
                return False
            reply.start_call(name)
            reply.add_arguments("".join(early) or "{}")
        reply.end_call()
        return True

    def _is_tool(self, name: str, site: CallSite) -> bool:
        return site.is_name(name)


@dataclass(frozen=True, kw_only=True)
class BareCalls(ObjectCalls):
    """Llama's call has no marker: it is an answer that is such an object, and names a tool."""

    @property
    def openers(self) -> tuple[str, ...]:
        return ("{", "<|python_tag|>")

    def signature(self, name: str, key: str, value: str, id: str) -> str:
        return ">\n\n" + self.example(name, key, value, id)

    def calls_start(self, text: str, start: int, end: int) -> int:
        return text.rfind('{"name"', start, end)

    def call_rule(self, grammar: Grammar, name: str, parameters: Schema) -> str:
        # All JSON: the lexer could not turn from a literal head to an answer that starts alike.
        arguments = as_object(parameters)
        members = {"name": {"const": name}, self.arguments_key: arguments}
        return grammar.json(
            rooted(as_object({"properties": members, "required": list(members)}), arguments)
        )

    def read(self, opener: str, site: CallSite) -> Reading[None]:
        if (yield from self._read_members(site) if opener == "{" else self.read_call(site)):
            yield from site.scanner.accept_spaced(";")

    def _is_tool(self, name: str, site: CallSite) -> bool:
        return name in site.reply.tools
