"""Turns a value that stands unquoted between two tags into JSON of the schema's type."""

import json
from collections.abc import Set

from ds4.chat.output.scanner import Scanner, Sink, result
from ds4.chat.tools.notation import Notation, escape
from ds4.chat.tools.schemas import json_type
from ds4.chat.tools.values import ValueReader, scalar_json

_LONGEST_NULL = len(" null ")


def to_json(text: str, types: Set[str]) -> str:
    """A value that fits none of the types stays a string. Empty `types` allows any."""
    try:
        value = json.loads(_mended(text.strip(), types), strict=False)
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


def _mended(text: str, types: Set[str]) -> str:
    """Templates print some values as Python does, and models learn that."""
    if types or text in ("True", "False", "None"):
        text = scalar_json(text) or text
    if not types & {"array", "object"} or not text.startswith(("[", "{")) or text.endswith(","):
        return text
    parts: list[str] = []
    scanner = Scanner.over(text[1:])
    reader = ValueReader(scanner, Notation(), parts.append)
    whole = result(reader.read(text[0], is_object=text[0] == "{"))
    prose = reader.saw_bare_text and "string" in types
    return "".join(parts) if whole and not prose and not scanner.unread.strip("]} \n") else text


class BareValue:
    """Streams a value once it can only be a string, and holds any other until its end."""

    def __init__(self, types: Set[str], sink: Sink) -> None:
        self._types, self._sink = types, sink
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
        self._sink('"' if self._streaming else to_json("".join(self._held), self._types))
