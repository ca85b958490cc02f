"""Writes grammars in llguidance's Lark dialect."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from llguidance import regex_to_lark

from ds4.chat.conversation import InputGrammar
from ds4.chat.tokenizer import whole_characters
from ds4.errors import RequestError

Schema = Mapping[str, Any]

# With free whitespace, a weak model can write blank lines until its limit.
_JSON_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
# When two marker tokens share a prefix, llguidance would force that prefix as plain text, after
# which neither token could be written.
_OPTIONS = '%llguidance {"no_forcing": true}'
_QUOTE = r'"\""'


class SchemaError(RequestError):
    """A schema cannot be enforced. The message names the keyword."""


@dataclass(frozen=True)
class Slot:
    """As a string schema's "slot", it leaves the string to a grammar of its own: see `inputs`."""

    id: int


class Grammar:
    """Named rules, which expressions refer to."""

    def __init__(self) -> None:
        self._definitions: dict[str, str] = {}
        self.slot_ends: dict[int, str | None] = {}
        """For each slot, the marker that ends its raw string, or None if it is a JSON string."""

    def reserve(self) -> str:
        """A name to define later, for a rule that refers to itself."""
        return self.rule("")

    def define(self, name: str, expression: str) -> str:
        self._definitions[name] = expression
        return name

    def rule(self, expression: str) -> str:
        return self.define(f"r{len(self._definitions)}", expression)

    def separated(self, members: Sequence[tuple[str, bool]], separator: str) -> str:
        """A rule for members in order, each given as its expression and whether it is required."""
        # Going back from the last member, `first` is the rule for the rest if none came before,
        # and `later` the rule for it if one did, so that a separator is needed.
        first = later = '""'
        for member, required in reversed(members):
            first = self.rule(f"{member} {later}{'' if required else f' | {first}'}")
            later = self.rule(f"({quote(separator)} {member}){'' if required else '?'} {later}")
        return first

    def lexeme(self, expression: str) -> str:
        """Defines a terminal. Unlike a rule, its expression may use & and ~."""
        return self.define(f"T{len(self._definitions)}", expression)

    def slot(self, slot: Slot, end: str | None) -> str:
        """The slot, and what ends its string."""
        self.slot_ends[slot.id] = end
        return self.rule(f"<[{slot.id}]> {quote(end) if end else _QUOTE}")

    def json(self, schema: Schema) -> str:
        if isinstance(slot := schema.get("slot"), Slot):
            return self.rule(f"{_QUOTE} {self.slot(slot, None)}")
        # llguidance's JSON has no place for a slot, so an object around one is spelled out.
        if _holds_slot(schema):
            members = (
                f"{quote(json.dumps(key))} /: ?/ {self.json(value)}"
                for key, value in schema["properties"].items()
            )
            return self.rule(f'"{{" {" /, ?/ ".join(members)} "}}"')
        try:
            text = json.dumps({**schema, "x-guidance": _JSON_LAYOUT}, allow_nan=False)
        except ValueError:
            raise SchemaError("a number in it is not finite") from None
        return self.rule(f"%json {text}")

    def text(self, start: str) -> str:
        lines = [f"{name}: {body}" for name, body in self._definitions.items() if body]
        return "\n".join([_OPTIONS, f"start: {start}", *lines])


def properties(schema: Schema) -> Mapping[str, object]:
    """Empty if the schema lists none, or not as an object."""
    found = schema.get("properties")
    return found if isinstance(found, Mapping) else {}


def _holds_slot(schema: object) -> bool:
    if not isinstance(schema, Mapping):
        return False
    return isinstance(schema.get("slot"), Slot) or any(
        map(_holds_slot, properties(schema).values())
    )


def any_of(options: Sequence[str]) -> str:
    """An expression for the alternatives of a value. Raises SchemaError if there are none."""
    if not any(options):
        raise SchemaError("enum or anyOf allows no value")
    return " | ".join(filter(None, options))


def input_text(given: InputGrammar) -> str:
    """A client's own grammar, ready to compile."""
    if given.syntax == "regex":
        return f"{_OPTIONS}\nstart: {regex(given.definition)}"
    return f"{given.definition}\n{_OPTIONS}"


def quote(text: str) -> str:
    return json.dumps(whole_characters(text), ensure_ascii=False)


def regex(pattern: str) -> str:
    return f"/{regex_to_lark(whole_characters(pattern), 'dw')}/"
