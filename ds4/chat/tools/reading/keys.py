"""Reads the keys of a call's arguments, and knows which parameters are still to come."""

import json
from collections.abc import Mapping

from ds4.chat.grammar.lark import Schema, properties
from ds4.chat.output.scanner import Reading, Scanner
from ds4.chat.tools.reading.notation import JSON_KEY, SPACED_KEY, Notation


class Keys:
    """The keys of one call. `parameters`, the tool's schema, settles what is ambiguous."""

    def __init__(self, scanner: Scanner, notation: Notation, parameters: Schema) -> None:
        self._scanner, self._notation, self.parameters = scanner, notation, parameters
        self.used: list[str] = []
        self.unused = list(properties(parameters))

    def use(self, key: str) -> None:
        self.used.append(key)
        self.unused = [name for name in self.unused if name != key]

    @property
    def current_schema(self) -> Schema:
        """The schema of the parameter whose value is being read."""
        schema = properties(self.parameters).get(self.used[-1]) if self.used else None
        return schema if isinstance(schema, Mapping) else {}

    def is_call_id(self, key: str | None) -> bool:
        """Whether a key may be the id that lists of JSON calls write after the arguments."""
        listed = properties(self.parameters)
        in_list = self._notation.outer_keys and self._notation.outer_brackets > 1
        return key == "id" and bool(in_list and listed) and key not in listed

    def is_required(self, key: str) -> bool:
        required = self.parameters.get("required")
        return isinstance(required, list) and key in required

    def read(self, *, keyword: bool = False) -> Reading[str | None]:
        """Reads a key and its separator.

        With `keyword`, as between Python's parentheses, a quoted word may be a value.
        """
        scanner, notation = self._scanner, self._notation
        start = scanner.offset
        if found := (yield from scanner.match(JSON_KEY)):
            return str(json.loads(found[1])).encode(errors="replace").decode()
        for pattern in (notation.key,) if keyword else (notation.loose_key, SPACED_KEY):
            if found := (yield from scanner.match(pattern)):
                return found[1].strip()
        if found := (yield from scanner.match(notation.lone_key)):
            follows, quoted = (yield from scanner.peek()), found.start(1) > 0
            known = found[1] in (*self.unused, *notation.outer_keys)
            before_string = follows in "\"'" if keyword else follows == notation.raw_quote[:1]
            if (not keyword if quoted else known or before_string) and follows not in "}])":
                return found[1]
        scanner.seek(start)
        glued = None if notation.is_json else (yield from scanner.accept(*self.unused))
        if glued and (yield from scanner.peek()).isdigit():
            return glued
        scanner.seek(start)
        return None

    def skip_colons(self) -> Reading[None]:
        yield from self._scanner.spaces()
        while (yield from self._scanner.accept(":", "=")):
            yield from self._scanner.spaces()

    def peek(self) -> Reading[tuple[str | None, bool]]:
        """The well-formed key that comes next, if one does, and whether it is quoted."""
        found = yield from self._scanner.look(self._scanner.match(self._notation.key))
        return (found[1], found.start(1) > 0) if found else (None, False)
