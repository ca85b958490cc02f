"""Writes grammars in llguidance's Lark dialect."""

import json
from collections.abc import Mapping
from typing import Any

from llguidance import regex_to_lark

from ds4.chat.tokenizer import whole_characters
from ds4.errors import RequestError

Schema = Mapping[str, Any]

# With free whitespace, a weak model can write blank lines until its limit.
_JSON_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
# When two marker tokens share a prefix, llguidance would force that prefix as plain text, after
# which neither token could be written.
_OPTIONS = '%llguidance {"no_forcing": true}'


class SchemaError(RequestError):
    """A schema cannot be enforced. The message names the keyword."""


class Grammar:
    """Named rules, which expressions refer to."""

    def __init__(self) -> None:
        self._definitions: dict[str, str] = {}

    def reserve(self) -> str:
        """A name to define later, for a rule that refers to itself."""
        return self.rule("")

    def define(self, name: str, expression: str) -> str:
        self._definitions[name] = expression
        return name

    def rule(self, expression: str) -> str:
        return self.define(f"r{len(self._definitions)}", expression)

    def lexeme(self, expression: str) -> str:
        """Defines a terminal. Unlike a rule, its expression may use & and ~."""
        return self.define(f"T{len(self._definitions)}", expression)

    def json(self, schema: Schema) -> str:
        try:
            text = json.dumps({**schema, "x-guidance": _JSON_LAYOUT}, allow_nan=False)
        except ValueError:
            raise SchemaError("a number in it is not finite") from None
        return self.rule(f"%json {text}")

    def text(self, start: str) -> str:
        lines = [f"{name}: {body}" for name, body in self._definitions.items() if body]
        return "\n".join([_OPTIONS, f"start: {start}", *lines])


def quote(text: str) -> str:
    return json.dumps(whole_characters(text), ensure_ascii=False)


def regex(pattern: str) -> str:
    return f"/{regex_to_lark(whole_characters(pattern), 'dw')}/"
