"""Turns an argument that was written as bare text into JSON of the schema's type."""

import ast
import json
from collections.abc import Set

from ds4.chat.output.scanner import Sink
from ds4.chat.tools.json_text import escape
from ds4.chat.tools.schemas import json_type

_WORDS = {"true": True, "false": False, "null": None, "none": None}
_LONGEST_NULL = len(" null ")


def to_json(text: str, types: Set[str]) -> str:
    """A value that fits none of the types stays a string. Empty `types` allows any."""
    try:
        value = _parse(text.strip(), loosely=bool(types))
        kind = json_type(value)
        if isinstance(value, float) and value.is_integer() and "number" not in types and types:
            value, kind = int(value), "integer"
        fits = not types or kind in types or (kind == "integer" and "number" in types)
        if fits and kind != "string":
            converted = json.dumps(value, ensure_ascii=False, allow_nan=False)
            return converted.encode(errors="backslashreplace").decode()
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        pass
    return f'"{escape(text)}"'


def _parse(text: str, *, loosely: bool) -> object:
    """Templates print some values as Python does, and models learn that."""
    if text.lower() in _WORDS and (loosely or text in ("True", "False", "None")):
        return _WORDS[text.lower()]
    try:
        return json.loads(text)
    except ValueError:
        if loosely and text.startswith(("[", "{")):
            return ast.literal_eval(text)
        raise


class ValueWriter:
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
