"""The one reader of values. It streams JSON for arguments in JSON, Python's or Gemma's notation.

Well-formed JSON passes through unchanged. Anything else is mended as it is read, because text
that has reached the client cannot be taken back.
"""

import json
from collections.abc import Mapping, Sequence, Set

from ds4.chat.grammar.lark import Schema, properties
from ds4.chat.output.scanner import Markers, Reading, Scanner, Sink
from ds4.chat.tools import schemas
from ds4.chat.tools.reading.keys import Keys
from ds4.chat.tools.reading.nesting import PUNCTUATION, Container, Nesting
from ds4.chat.tools.reading.notation import JSON_KEY, Notation, escape
from ds4.chat.tools.reading.scalars import ScalarReader

_CLOSERS = {"{": "}", "[": "]", "(": ")"}
_KINDS = {"{": {"object"}, "[": {"array"}}
_JSON_SPACE = " \t\r\n"


class ValueReader:
    """Reads one object or array, and writes it to `sink` as JSON.

    `parameters` is the tool's schema, and `next_calls` are texts with which another call can start.
    """

    def __init__(
        self,
        scanner: Scanner,
        notation: Notation,
        sink: Sink = lambda _: None,
        parameters: Schema | None = None,
        next_calls: Sequence[str] = (),
    ) -> None:
        self.scanner, self.notation, self.sink = scanner, notation, sink
        self.keys = Keys(scanner, notation, parameters or {})
        self._nesting = Nesting(scanner, notation, self.keys, next_calls)
        self._open = self._nesting.open
        self.scalars = ScalarReader(self._nesting)
        self._unsent = ""
        """The opening bracket, until a value shows that the text is what it seems."""
        self._braces_counted = False

    def read(self, opener: str, *, is_object: bool) -> Reading[bool]:
        """Reads on from an opening bracket. False if a limit cut the text, or nothing made sense.

        Stops before text that cannot be part of the value, and closes what is open.
        """
        scanner, outside = self.scanner, len(self._open)
        self._open.append(Container(_CLOSERS[opener], is_object))
        self._unsent = "{" if is_object else "["
        while len(self._open) > outside:
            start = scanner.offset
            yield from self._skip_separators()
            gap = scanner.text(start)
            if (yield from self._nesting.markup()):
                break
            if (yield from scanner.peek()) in _CLOSERS.values():
                yield from self._close(gap)
            elif not (yield from self._item(gap)):
                if self._unsent and not scanner.ran_out:
                    return False
                break
        if len(self._open) > outside and scanner.ran_out:
            scanner.seek(scanner.length)
            self._emit("")
            return False
        while len(self._open) > outside:
            self._pop("")
        return True

    def string(self) -> Reading[str | None]:
        """Reads a quoted string that is a member of an object, and returns its value."""
        parts: list[str] = []
        self._open.append(Container("}", is_object=True))
        whole = yield from self.scalars.read_quoted(parts.append)
        self._open.pop()
        return str(json.loads("".join(parts))).encode(errors="replace").decode() if whole else None

    def _emit(self, text: str) -> None:
        text, self._unsent = self._unsent + text, ""
        self.sink(text)

    def _spacing(self, written: str, usual: str) -> str:
        """Punctuation as the model spaced it, if that is valid JSON."""
        is_valid = self.notation.is_json and written.strip(_JSON_SPACE) == usual.strip()
        return written if is_valid else usual

    def _pop(self, gap: str) -> None:
        self._emit(self._spacing(gap, "") + ("}" if self._open.pop().is_object else "]"))

    def _skip_separators(self) -> Reading[None]:
        scanner = self.scanner
        yield from scanner.spaces()
        while mark := (yield from scanner.accept(",", ";", ":", "=", "// ", "# ")):
            if len(mark) > 1:  # A comment runs to the end of its line.
                yield from scanner.head(Markers("\n"))
            yield from scanner.spaces()

    def _close(self, gap: str) -> Reading[None]:
        """Reads a closing bracket, which is a stray one if the same object goes on after it."""
        scanner, keys, inner = self.scanner, self.keys, self._open[-1]
        fits, outermost = scanner.take(1) == inner.closer, len(self._open) == 1
        if inner.is_object and (outermost or not fits):
            start, outer_keys = scanner.offset, self.notation.outer_keys
            between = yield from scanner.match(PUNCTUATION)
            key, _ = yield from keys.peek()
            if key and key not in keys.used and key not in outer_keys:
                # A key that the tool does not list may belong to what surrounds the arguments.
                surrounded = inner.has_keywords or (outer_keys and properties(keys.parameters))
                unlisted = between and "," in between[0] and not surrounded
                if (key in keys.unused or unlisted) if outermost else key not in keys.unused:
                    return
            scanner.seek(start)
        self._pop(gap)

    def _item(self, gap: str) -> Reading[bool]:
        """Reads a member of an object or an element of an array. False if none comes."""
        inner = self._open[-1]
        lead = self._spacing(gap, "" if inner.empty else ", ")
        if inner.is_object:
            doubled = inner.empty and not inner.has_keywords
            if doubled and (yield from self.scanner.accept("{")):
                return True
            return (yield from self._member(lead))
        key, quoted = yield from self.keys.peek()
        if len(self._open) > 1 and (quoted or key in self.keys.unused):
            self._pop("")  # The array's closing bracket is missing.
            return True
        return (yield from self._value(lead, frozenset()))

    def _member(self, lead: str) -> Reading[bool]:
        scanner, keys, inner = self.scanner, self.keys, self._open[-1]
        start, outermost = scanner.offset, len(self._open) == 1
        key = yield from keys.read(keyword=inner.has_keywords)
        if key is None and outermost and not scanner.ran_out:
            key = yield from self._implied_key()
        if key is None:
            return False
        if len(self._open) <= 2 and (yield from self._belongs_outside(key, start)):
            scanner.seek(start)
            self._pop("")
            return True
        yield from keys.skip_colons()
        written = scanner.text(start)
        exact = self.notation.is_json and JSON_KEY.match(written)
        if not exact or written[exact.end() :].strip(_JSON_SPACE):
            written = f'"{escape(key)}": '
        no_value = (yield from scanner.peek()) in ",}])" or (yield from self._nesting.markup())
        if no_value or (yield from keys.peek())[0] in (key, *keys.unused):
            return not self._unsent  # The value is missing, or the key is doubled.
        if not outermost:
            return (yield from self._value(lead + written, frozenset()))
        keys.use(key)
        types = schemas.parameter_types(keys.parameters, key)
        return (yield from self._value(lead + written, types))

    def _implied_key(self) -> Reading[str | None]:
        """The parameter for a value with no key: Python's next, or the only one of its type."""
        keys, first = self.keys, (yield from self.scanner.peek())
        if not keys.unused or not (first in "[{" or (yield from self.scalars.is_next())):
            return None
        if self._open[-1].has_keywords:
            return keys.unused[0]
        kinds = _KINDS.get(first, {"string"} if first in "\"'<" else {"integer", "number"})
        fitting = [
            key for key in keys.unused if kinds & schemas.parameter_types(keys.parameters, key)
        ]
        return fitting[0] if keys.used and len(fitting) == 1 and not first.isalpha() else None

    def _belongs_outside(self, key: str, start: int) -> Reading[bool]:
        """Whether a key belongs to the object around this one, whose closing brace is missing."""
        scanner, keys, end = self.scanner, self.keys, self.scanner.offset
        if len(self._open) == 1:
            if not keys.is_call_id(key) or not scanner.may_reread:
                return False
            scanner.seek(start)
            yield from self._skim("{")
            follows = yield from scanner.accept_spaced("}", ', "id"')
            scanner.seek(end)
            return not follows and not scanner.ran_out
        if key not in keys.unused:
            return False
        if self._open[0].has_keywords:
            return scanner.text(start).endswith("=")
        nested = properties(keys.current_schema)
        if self._braces_counted or key in nested or not (nested or keys.is_required(key)):
            return False
        self._braces_counted, closers = True, 0
        scanner.seek(start)
        yield from self._skim("{")
        while (mark := (yield from scanner.accept_spaced("}", "]", ","))) not in (None, ","):
            closers += 1
        yield from scanner.spaces()
        next_key, _ = yield from keys.peek()
        goes_on = mark == "," and not closers and not keys.is_call_id(next_key)
        scanner.seek(end)
        # A comma after the brackets means that a list of calls is still open.
        return (
            not (goes_on or scanner.ran_out)
            and closers + (mark == ",") <= self.notation.outer_brackets
        )

    def _value(self, lead: str, types: Set[str]) -> Reading[bool]:
        """Writes `lead`, and a value or its opening bracket. False if there is no value."""
        scanner, inner, start = self.scanner, self._open[-1], self.scanner.offset
        inner.empty = False
        self._emit(lead)
        opener = yield from scanner.accept(*_CLOSERS)
        if opener == "[" and types and (yield from scanner.look(self._has_doubled_bracket())):
            scanner.take(1)
        if not opener and inner.is_object:
            key, quoted = yield from self.keys.peek()
            opener = "{" if quoted or (key and types == {"object"}) else None
        if opener:
            self._emit("{" if opener == "{" else "[")
            self._open.append(Container(_CLOSERS[opener], opener == "{"))
        elif types == {"array"}:
            yield from self._scalar_for_array()
        else:
            yield from self.scalars.read(self._emit, types)
        return bool(opener) or scanner.offset > start

    def _scalar_for_array(self) -> Reading[None]:
        """The array's opening bracket is missing if more elements or the closing one follow."""
        parts: list[str] = []
        self._open.append(Container("]", is_object=False, empty=False))
        yield from self.scalars.read(parts.append, frozenset())
        if (yield from self.scanner.look(self._array_goes_on())):
            self._emit("[")
        else:
            self._open.pop()
        self._emit("".join(parts))

    def _has_doubled_bracket(self) -> Reading[bool]:
        """Whether a parameter's array starts with a `[` too many. Its first has been read."""
        items = self.keys.current_schema.get("items")
        if not isinstance(items, Mapping) or items.get("type", "array") == "array":
            return False
        if not (yield from self.scanner.accept("[")):
            return False
        yield from self._skim("[")
        return not (yield from self._array_goes_on()) and not self.scanner.ran_out

    def _array_goes_on(self) -> Reading[bool]:
        mark = yield from self.scanner.accept_spaced("]", ",")
        yield from self.scanner.spaces()
        closes = (yield from self.scanner.peek()) in "})"
        key, _ = yield from self.keys.peek()
        ends = closes or key or (yield from self.scanner.match(JSON_KEY))
        return mark == "]" or (mark == "," and not ends)

    def _skim(self, opener: str) -> Reading[None]:
        """Reads the rest of a nested object or array, and writes nothing."""
        reader = ValueReader(self.scanner, self.notation)
        reader._open.append(Container("}", is_object=True))
        yield from reader.read(opener, is_object=opener == "{")
