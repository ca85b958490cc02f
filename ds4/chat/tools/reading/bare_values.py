"""Turns a value that stands unquoted between two tags into JSON of the schema's type."""

import json
from collections.abc import Set

from ds4.chat.grammar.lark import Schema, properties
from ds4.chat.output.scanner import Scanner, Sink, result
from ds4.chat.tools.reading.notation import Notation, escape
from ds4.chat.tools.reading.scalars import scalar_json
from ds4.chat.tools.reading.values import ValueReader
from ds4.chat.tools.schemas import json_type, parameter_types

_LONGEST_NULL = len(" null ")


def _to_json(text: str, types: Set[str], schema: object) -> str:
    """A value that fits none of the types stays a string. Empty `types` allows any."""
    try:
        value = _parse(text.strip(), types, schema)
        kind = json_type(value)
        if isinstance(value, float) and value.is_integer() and "number" not in types and types:
            value, kind = int(value), "integer"
        fits = not types or kind in types or (kind == "integer" and "number" in types)
        if fits and kind != "string":
            converted = json.dumps(value, ensure_ascii=False, allow_nan=False)
            return converted.encode(errors="backslashreplace").decode()
    except (ValueError, RecursionError):
        pass
    return f'"{escape(text)}"'


def _parse(text: str, types: Set[str], schema: object) -> object:
    if types and "string" not in types:
        text = text.removeprefix(">")  # The tag's last character is doubled.
    # Templates print some values as Python does, and models learn that.
    if types or text in ("True", "False", "None"):
        text = scalar_json(text) or text
    try:
        return json.loads(text, strict=False)
    except ValueError:
        bracketed = text.startswith(("[", "{")) or text.endswith(("]", "}"))
        if not (types & {"array", "object"} and bracketed) or text.endswith(","):
            raise
    # As the one argument of a call, the text gets the repairs that need its schema.
    parts: list[str] = []
    scanner = Scanner.over(f'"value": {text}')
    reader = ValueReader(scanner, Notation(), parts.append, {"properties": {"value": schema}})
    result(reader.read("{", is_object=True))
    arguments = json.loads("".join(parts))
    is_prose = reader.scalars.saw_bare_text and "string" in types
    if is_prose or scanner.unread.strip("]} \n") or list(arguments) != ["value"]:
        raise ValueError("the text is more than a value")
    return arguments["value"]


class BareValue:
    """Streams a value once it can only be a string, and holds any other until its end."""

    def __init__(self, parameters: Schema, key: str, sink: Sink, *, says_string: bool) -> None:
        types = parameter_types(parameters, key)
        self._types = {"string"} if says_string and (not types or "string" in types) else types
        self._schema = properties(parameters).get(key) or {}
        self._sink = sink
        self._held: list[str] = []
        self._length = 0
        self._streaming = False

    def write(self, text: str) -> None:
        if self._streaming:
            self._sink(escape(text))
            return
        self._held.append(text)
        self._length += len(text)
        if self._types == {"string"} or (
            self._types == {"string", "null"} and self._length > _LONGEST_NULL
        ):
            self._streaming = True
            self._sink('"' + escape("".join(self._held)))

    def end(self) -> None:
        text = "".join(self._held)
        self._sink('"' if self._streaming else _to_json(text, self._types, self._schema))
