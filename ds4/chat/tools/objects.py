"""Formats whose call is one JSON object, with the name and the arguments as its members."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property

import regex

from ds4.chat.grammar.lark import Grammar, Schema, properties, quote
from ds4.chat.output.scanner import Reading, Sink
from ds4.chat.tools.base import CallFormat
from ds4.chat.tools.reading.notation import Notation
from ds4.chat.tools.reading.site import CallSite, read_object
from ds4.chat.tools.reading.values import ValueReader
from ds4.chat.tools.schemas import as_object, rooted

_NAME_KEYS = ("name", "tool_name", "tool", "function")
_ARGUMENTS_KEYS = ("arguments", "parameters", "args", "params")
_IGNORED_KEYS = ("type", "id", "tool_call_id", "call_id", "index")
_NUMBER = regex.compile(r"\d{1,32}")


@dataclass(frozen=True, kw_only=True)
class ObjectCalls(CallFormat):
    name_key: str = "name"
    """Empty if the name is the object's only key, with the arguments as its value."""
    arguments_key: str = "arguments"

    @cached_property
    def notation(self) -> Notation:
        keys = {self.name_key, self.arguments_key, "name", *_IGNORED_KEYS}
        around = super().notation
        return replace(around, outer_brackets=around.outer_brackets + 1, outer_keys=frozenset(keys))

    def write_call(self, name: str, arguments: Mapping[str, object], id: str) -> str:
        return self._head(name) + self.write_arguments(arguments) + "}"

    def call_rule(self, grammar: Grammar, name: str, parameters: Schema) -> str:
        head = self._head(name)
        return grammar.rule(f'{quote(head)} {grammar.json(as_object(parameters))} "}}"')

    def read_call(self, site: CallSite) -> Reading[bool]:
        scanner = site.scanner
        members = ValueReader(scanner, self.notation)
        name, early = None, list[str]()
        while True:
            while (yield from scanner.accept_spaced("{", ",")):
                pass
            yield from scanner.spaces()
            start = scanner.offset
            if (key := (yield from members.keys.read())) is None:
                break
            yield from members.keys.skip_colons()
            holds_object = (yield from scanner.peek()) == "{"
            if not self.name_key:
                name = site.tool_name(key)
                return name is not None and (yield from self._read_arguments(site, name))
            if key in (self.arguments_key, *_ARGUMENTS_KEYS):
                if name is not None:
                    return (yield from self._read_arguments(site, name))
                held = ValueReader(scanner, self.notation, early.append)
                if early or not (yield from read_object(held)):
                    return False
            elif key in (self.name_key, *_NAME_KEYS) and name is None and not holds_object:
                if not (name := site.tool_name((yield from members.string()) or "")):
                    return False
            elif name and not early and key in properties(site.parameters(name)):
                scanner.seek(start)  # The arguments stand beside the name.
                return (yield from self._read_arguments(site, name))
            elif name and not early and holds_object and not site.offered_only:
                return (yield from self._read_arguments(site, name))  # Their key is misspelt.
            elif not (key == "function" and holds_object) and not (
                key in _IGNORED_KEYS and (yield from _skip_scalar(members))
            ):
                return False
        # With no marker around it, an object that only has a name is more likely to be data.
        plain = not self.inline or not site.offered_only
        if name is None or not (early or plain) or not (yield from scanner.accept_spaced("}")):
            return False
        site.builder.add_call(name, "".join(early) or "{}")
        return True

    def _read_arguments(self, site: CallSite, name: str) -> Reading[bool]:
        """Reads the arguments, and the members that follow them."""
        scanner = site.scanner
        if not (yield from site.read_arguments(name, self.notation)):
            return False
        members, end = ValueReader(scanner, self.notation), scanner.offset
        while (yield from scanner.accept_spaced(",")) or (yield from members.keys.peek())[1]:
            yield from scanner.spaces()
            if (yield from members.keys.read()) is None or not (yield from _skip_scalar(members)):
                break
            end = scanner.offset
        scanner.seek(scanner.length if scanner.ran_out else end)
        return True

    def _head(self, name: str) -> str:
        quoted = json.dumps(name, ensure_ascii=False)
        if not self.name_key:
            return f"{{{quoted}: "
        return f'{{"{self.name_key}": {quoted}, "{self.arguments_key}": '


@dataclass(frozen=True, kw_only=True)
class BareCalls(ObjectCalls):
    """Llama's call has no marker: it is an answer that is such an object, and names a tool."""

    @property
    def openers(self) -> tuple[str, ...]:
        return ("{", "<|python_tag|>")

    @cached_property
    def opening(self) -> tuple[str, ...]:
        return self.openers[1:]

    def signature(self, name: str, key: str, value: str, id: str) -> str:
        return ">\n\n" + self.example(name, key, value, id)

    def calls_start(self, text: str, start: int, end: int) -> int:
        return text.rfind('{"name"', start, end)

    def call_rule(self, grammar: Grammar, name: str, parameters: Schema) -> str:
        # The head is JSON too. After the start of a literal head, llguidance's lexer could not go
        # on with a JSON answer that starts the same way.
        arguments = as_object(parameters)
        members = {"name": {"const": name}, self.arguments_key: arguments}
        return grammar.json(
            rooted(as_object({"properties": members, "required": list(members)}), arguments)
        )

    def announce(self, opener: str, site: CallSite, begin: Sink) -> Reading[None]:
        start = site.scanner.offset
        yield from site.scanner.accept_spaced("{")
        if (yield from site.scanner.accept_spaced('"name"')):
            begin('{"name"')
        site.scanner.seek(start)

    def read_call(self, site: CallSite) -> Reading[bool]:
        site.offered_only = True
        return (yield from super().read_call(site))


def _skip_scalar(members: ValueReader) -> Reading[bool]:
    yield from members.scanner.spaces()
    return (yield from members.string()) is not None or bool(
        (yield from members.scanner.match(_NUMBER))
    )
