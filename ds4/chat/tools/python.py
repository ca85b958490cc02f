"""Calls in Python's syntax, such as LFM2's `[get_weather(city="Oslo", exact=True)]`."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property

from ds4.chat.grammar.lark import Grammar, Schema, any_of, quote
from ds4.chat.output.scanner import Reading
from ds4.chat.tools import schemas
from ds4.chat.tools.base import CallFormat
from ds4.chat.tools.reading.notation import Notation
from ds4.chat.tools.reading.site import CallSite

_ANY_KEY = "/[a-zA-Z_][a-zA-Z0-9_]{0,63}/"


@dataclass(frozen=True, kw_only=True)
class PythonCalls(CallFormat):
    after_name: str = ""
    """Stands between the name and the parenthesis, as `.call` does for Llama's built-in tools."""

    @cached_property
    def notation(self) -> Notation:
        return replace(super().notation, python=True)

    def write_arguments(self, arguments: Mapping[str, object]) -> str:
        """The text between a call's parentheses."""
        return ", ".join(f"{key}={self.notation.write(value)}" for key, value in arguments.items())

    def write_call(self, name: str, arguments: Mapping[str, object], id: str) -> str:
        return f"{name}{self.after_name}({self.write_arguments(arguments)})"

    def read_call(self, site: CallSite) -> Reading[bool]:
        word = yield from site.word()
        name = site.tool_name(word if word in site.builder.tools else word.removesuffix(".call"))
        if name is None or not (yield from site.scanner.accept("(")):
            return False
        return (yield from site.read_arguments(name, self.notation, opened="("))

    def call_rule(self, grammar: Grammar, name: str, parameters: Schema) -> str:
        if set(parameters) <= {"type"}:
            argument = f'{_ANY_KEY} "=" {self._value_rule(grammar, {}, {})}'
            options = [f'({argument} (", " {argument})*)?']
        else:
            options = [
                self._arguments_rule(grammar, branch, parameters)
                for branch in schemas.branches(parameters, parameters)
            ]
        return grammar.rule(f'{quote(f"{name}{self.after_name}(")} ({" | ".join(options)}) ")"')

    def _arguments_rule(self, grammar: Grammar, branch: Schema, root: Schema) -> str:
        arguments = [
            (f"{quote(key + '=')} {self._value_rule(grammar, schema, root)}", required)
            for key, schema, required in schemas.members(branch)
        ]
        return grammar.separated(arguments, ", ")

    def _value_rule(self, grammar: Grammar, schema: object, root: Schema) -> str:
        """Values are JSON, except that a constant at the top has Python's spelling."""
        options = []
        for branch in schemas.branches(schema, root):
            values = schemas.listed_values(branch)
            if values is None and branch.get("type") in ("boolean", "null"):
                values = [True, False] if branch["type"] == "boolean" else [None]
            if values is None:
                options.append(grammar.json(schemas.rooted(branch, root)))
                values = [] if branch else [True, False, None]
            options += [quote(self.notation.write(value)) for value in values]
        return grammar.rule(any_of(options))
