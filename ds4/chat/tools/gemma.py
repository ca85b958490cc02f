"""Gemma 4's format: like JSON, but with bare keys, and unescaped strings between two tokens."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property

from ds4.chat.grammar.lark import Grammar, Schema, any_of, quote
from ds4.chat.output.scanner import Reading
from ds4.chat.tools import schemas
from ds4.chat.tools.base import CallFormat
from ds4.chat.tools.reading.notation import Notation
from ds4.chat.tools.reading.site import CallSite


@dataclass(frozen=True, kw_only=True)
class GemmaCalls(CallFormat):
    quote: str = '<|"|>'

    @cached_property
    def notation(self) -> Notation:
        return replace(super().notation, raw_quote=self.quote)

    def write_call(self, name: str, arguments: Mapping[str, object], id: str) -> str:
        return f"call:{name}{self.write_arguments(arguments)}"

    def call_rule(self, grammar: Grammar, name: str, parameters: Schema) -> str:
        values = _Values(grammar, parameters, self.notation)
        arguments = values.rule({"type": "object", **parameters})
        return grammar.rule(f"{quote(f'call:{name}')} {arguments}")

    def read_call(self, site: CallSite) -> Reading[bool]:
        word = yield from site.word()
        if word == "call:":
            word += yield from site.word()
        name = site.tool_name(word.removeprefix("call:"))
        if name not in site.builder.tools:
            # An offered tool is called even if the word before it is missing or misspelt.
            slip = word.rpartition(":")[2] if ":" in word else word.removeprefix("call")
            name = slip if slip in site.builder.tools else name if word[:5] == "call:" else None
        opened = yield from site.scanner.accept_spaced("{", "(")
        if name is None or opened is None:
            return False
        return (yield from site.read_arguments(name, self.notation, opened=opened))


class _Values:
    """Grammar rules for the values of one tool's schema."""

    def __init__(self, grammar: Grammar, root: Schema, notation: Notation) -> None:
        self._grammar, self._root, self._notation = grammar, root, notation
        self._rules: dict[str, str] = {}

    def rule(self, schema: object) -> str:
        key = repr(schema)
        if key not in self._rules:
            name = self._rules[key] = self._grammar.reserve()
            options = [self._branch(each) for each in schemas.branches(schema, self._root)]
            self._grammar.define(name, any_of(options))
        return self._rules[key]

    def _branch(self, branch: Schema) -> str:
        if (values := schemas.listed_values(branch)) is not None:
            return " | ".join(quote(self._notation.write(value)) for value in values)
        match branch.get("type"):
            case None:
                kinds = ["string", "number", "boolean", "null", "array", "object"]
                return self.rule({**branch, "type": kinds})
            case "string":
                mark = self._notation.raw_quote
                return f"{quote(mark)} {schemas.raw_string_rule(self._grammar, branch, mark)}"
            case "array":
                return self._array(branch)
            case "object":
                return self._object(branch)
            case _:
                return self._grammar.json(schemas.rooted(branch, self._root))

    def _array(self, branch: Schema) -> str:
        schemas.refuse_others(branch, "items", "minItems", "maxItems")
        fewest, most = schemas.bounds(branch, "minItems", "maxItems")
        if most == 0:
            return '"[]"'
        item = self.rule(branch.get("items", {}))
        more = f'("," {item}){{{max(fewest - 1, 0)},{"" if most is None else most - 1}}}'
        return f'"[" ({item} {"" if most == 1 else more}){"" if fewest else "?"} "]"'

    def _object(self, branch: Schema) -> str:
        members = schemas.members(branch)
        others = branch.get("additionalProperties", "properties" not in branch)
        if not members and others is not False:
            member = f'/[a-zA-Z_][a-zA-Z0-9_.-]{{0,63}}/ ":" {self.rule(others)}'
            return f'"{{" ({member} ("," {member})*)? "}}"'
        # The template sorts keys, so the model does too.
        written = [
            (f"{quote(key + ':')} {self.rule(schema)}", required)
            for key, schema, required in sorted(members, key=lambda each: each[0].lower())
        ]
        return f'"{{" {self._grammar.separated(written, ",")} "}}"'
