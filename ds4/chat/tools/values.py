"""The one reader of values. It streams JSON for arguments in JSON, Python's or Gemma's notation.

Well-formed JSON passes through unchanged. Anything else is mended as it is read, because text
that has reached the client cannot be taken back.
"""

import json
import math
from collections.abc import Mapping, Set
from dataclasses import dataclass

import regex

from ds4.chat.grammar.lark import Schema
from ds4.chat.output.scanner import Markers, Reading, Scanner, Sink
from ds4.chat.tools import schemas
from ds4.chat.tools.markup import accept_similar, is_tag
from ds4.chat.tools.notation import JSON_KEY, SPACED_KEY, Notation, escape
from ds4.chat.tools.strings import Ending, StringReader

_CLOSERS = {"{": "}", "[": "]", "(": ")"}
_WORDS = {"true": "true", "false": "false", "null": "null", "none": "null"}
_SCALAR = regex.compile(r"[\w.+-]{1,4096}")
_JUNK = regex.compile(r"[\s,;.:}\])]{1,64}")
_JSON_SPACE = " \t\r\n"


@dataclass
class _Container:
    closer: str
    is_object: bool
    empty: bool = True


class ValueReader:
    """Reads one object or array. `parameters`, a tool's schema, settles what is ambiguous."""

    def __init__(
        self, scanner: Scanner, notation: Notation, sink: Sink, parameters: Schema | None = None
    ) -> None:
        self._scanner, self._notation, self._sink = scanner, notation, sink
        self._parameters = parameters or {}
        self._unused = list(property_names(self._parameters))
        self._used: list[str] = []
        self._open: list[_Container] = []
        self._unsent = ""
        """The opening bracket, until a value shows that the text is what it seems."""
        self.saw_bare_text = False

    def read(self, opener: str, *, is_object: bool) -> Reading[bool]:
        """Reads on from an opening bracket. False if a limit cut the text, or nothing made sense.

        Stops before text that cannot be part of the value, and closes what is open.
        """
        scanner = self._scanner
        self._open.append(_Container(_CLOSERS[opener], is_object))
        self._unsent = "{" if is_object else "["
        while self._open:
            start = scanner.offset
            yield from self._skip_separators()
            gap = scanner.text(start)
            if (yield from scanner.look(self._markup())):
                break
            if (yield from scanner.peek()) in _CLOSERS.values():
                yield from self._close(gap)
            elif not (yield from self._item(gap)):
                if self._unsent and not scanner.ran_out:
                    return False
                break
        if self._open and scanner.ran_out:
            scanner.seek(scanner.length)
            self._emit("")
            return False
        while self._open:
            self._pop("")
        return True

    def key(self) -> Reading[str | None]:
        """Reads a key and its separator."""
        scanner, notation = self._scanner, self._notation
        start = scanner.offset
        if found := (yield from scanner.match(JSON_KEY)):
            return str(json.loads(found[1])).encode(errors="replace").decode()
        for pattern in (notation.key,) if notation.python else (notation.loose_key, SPACED_KEY):
            if found := (yield from scanner.match(pattern)):
                return found[1].strip()
        if found := (yield from scanner.match(notation.lone_key)):
            follows = yield from scanner.peek()
            quoted = found[0][0] in "\"'"
            known = found[1] in (*self._unused, *notation.outer_keys)
            # In Python, a quoted word with no separator is a positional argument.
            is_key = known and not quoted if notation.python else known or quoted
            if is_key and follows not in "}])":
                return found[1]
        scanner.seek(start)
        return None

    def string(self) -> Reading[str | None]:
        """Reads a quoted string that is a member of an object, and returns its value."""
        parts: list[str] = []
        self._open.append(_Container("}", is_object=True))
        quote = yield from self._opening_quote()
        whole = quote and (yield from self._string(quote, parts.append))
        self._open.pop()
        return str(json.loads("".join(parts))).encode(errors="replace").decode() if whole else None

    def ending_after_quote(self) -> Reading[Ending]:
        ending = yield from self._scanner.look(self._ending())
        return Ending.SURE if self._scanner.ran_out else ending

    def brackets_before(self, punctuation: str, quote: str) -> Reading[int | None]:
        scanner, depth = self._scanner, len(self._open)
        marker = yield from scanner.look(self._markup())
        if marker and not scanner.ran_out and (is_tag(marker) or set(punctuation) & set("}])")):
            return depth + self._notation.outer_brackets
        if "," not in punctuation:
            return None
        key = yield from scanner.look(scanner.match(self._notation.key))
        at_quote = quote and (yield from scanner.look(scanner.accept(quote)))
        if key and (at_quote or not quote or (key[1] in self._unused and not self._is_json)):
            return depth - 1
        return depth - 1 if not self._open[-1].is_object and (at_quote or not quote) else None

    @property
    def _is_json(self) -> bool:
        return self._notation.is_json

    def _emit(self, text: str) -> None:
        text, self._unsent = self._unsent + text, ""
        self._sink(text)

    def _spacing(self, written: str, usual: str) -> str:
        """Punctuation as the model spaced it, if that is valid JSON."""
        return written if self._is_json and written.strip(_JSON_SPACE) == usual.strip() else usual

    def _pop(self, gap: str) -> None:
        self._emit(self._spacing(gap, "") + ("}" if self._open.pop().is_object else "]"))

    def _skip_separators(self) -> Reading[None]:
        scanner = self._scanner
        yield from scanner.spaces()
        while mark := (yield from scanner.accept(",", ";", ":", "=", "// ", "# ")):
            if len(mark) > 1:  # A comment runs to the end of its line.
                yield from scanner.head(Markers("\n"))
            yield from scanner.spaces()

    def _markup(self) -> Reading[str | None]:
        """Reads a marker that follows the arguments. The end of the text counts as one."""
        scanner, ends = self._scanner, self._notation.ends
        if (yield from scanner.accept_end(*ends)):
            return "<end>"
        if (yield from scanner.peek()) == "<":
            return (yield from accept_similar(scanner, ends))
        return (yield from scanner.accept(*ends))  # An array can resemble `[TOOL_CALLS]`.

    def _close(self, gap: str) -> Reading[None]:
        """Reads a closing bracket, which is a stray one if the same object goes on after it."""
        scanner, inner = self._scanner, self._open[-1]
        fits, outermost = scanner.take(1) == inner.closer, len(self._open) == 1
        if inner.is_object and (outermost or not fits):
            start, outer_keys = scanner.offset, self._notation.outer_keys
            junk = yield from scanner.match(_JUNK)
            found = yield from scanner.look(scanner.match(self._notation.key))
            if found and found[1] not in (*self._used, *outer_keys):
                listed, follows = found[1] in self._unused, bool(junk and "," in junk[0])
                unlisted = follows and not (outer_keys and property_names(self._parameters))
                if (listed or unlisted) if outermost else not listed:
                    return
            scanner.seek(start)
        self._pop(gap)

    def _item(self, gap: str) -> Reading[bool]:
        """Reads a member of an object or an element of an array. False if none comes."""
        scanner, inner = self._scanner, self._open[-1]
        lead = self._spacing(gap, "" if inner.empty else ", ")
        if not inner.is_object:
            if len(self._open) > 1 and (yield from self._sees_key()):
                self._pop("")  # The array's closing bracket is missing.
                return True
            return (yield from self._value(lead, frozenset()))
        if inner.empty and not self._notation.python and (yield from scanner.accept("{")):
            return True

        start, outermost = scanner.offset, len(self._open) == 1
        key = yield from self.key()
        if key is None and outermost and not scanner.ran_out:
            key = yield from self._implied_key()
        if key is None:
            return False
        yield from self.skip_colons()
        written = scanner.text(start)
        exact = JSON_KEY.match(written)
        if not (self._is_json and exact and not written[exact.end() :].strip(_JSON_SPACE)):
            written = f'"{escape(key)}": '
        types = schemas.parameter_types(self._parameters, key) if outermost else frozenset()
        no_value = (yield from scanner.peek()) in ",}])" or (
            yield from scanner.look(self._markup())
        )
        if no_value or (yield from self._sees_key(key)) in (key, *self._unused):
            return not self._unsent  # The value is missing, or the key is doubled.
        if outermost:
            self._used.append(key)
            self._unused = [name for name in self._unused if name != key]
        return (yield from self._value(lead + written, types))

    def skip_colons(self) -> Reading[None]:
        yield from self._scanner.spaces()
        while (yield from self._scanner.accept(":", "=")):
            yield from self._scanner.spaces()

    def _sees_key(self, *also: str) -> Reading[str | None]:
        """The key that stands where a value should. Bare text is one only if a parameter has it."""
        found = yield from self._scanner.look(self._scanner.match(self._notation.key))
        is_key = found and (found.start(1) > 0 or found[1] in (*also, *self._unused))
        return found[1] if found and is_key else None

    def _implied_key(self) -> Reading[str | None]:
        """The parameter that a value with no key is for: Python's next, or the only one left."""
        scanner = self._scanner
        word = yield from scanner.look(scanner.match(_SCALAR))
        quoted = yield from scanner.look(scanner.accept(*self._notation.quotes, "[", "{"))
        implied = self._notation.python or (len(self._unused) == 1 and self._used)
        is_value = quoted or (word and scalar_json(word[0]))
        return self._unused[0] if implied and is_value and self._unused else None

    def _value(self, lead: str, types: Set[str]) -> Reading[bool]:
        """Writes `lead`, and a value or its opening bracket. False if there is no value."""
        scanner, inner = self._scanner, self._open[-1]
        opener = yield from scanner.accept("{", "[", "(")
        if not opener and inner.is_object and (yield from self._lacks_brace(types)):
            opener = "{"
        parts: list[str] = []
        if not opener and types == {"array"}:
            # The opening bracket is missing if more elements or the closing one follow.
            self._open.append(_Container("]", is_object=False, empty=False))
            yield from self._scalar(parts.append, frozenset())
            if (yield from scanner.look(self._array_goes_on())):
                parts.insert(0, "[")
            else:
                self._open.pop()
        start = scanner.offset
        self._emit(lead)
        inner.empty = False
        if opener:
            self._emit("{" if opener == "{" else "[")
            self._open.append(_Container(_CLOSERS[opener], opener == "{"))
        elif parts:
            self._emit("".join(parts))
        else:
            yield from self._scalar(self._emit, types)
        return bool(opener or parts) or scanner.offset > start

    def _lacks_brace(self, types: Set[str]) -> Reading[bool]:
        found = yield from self._scanner.look(self._scanner.match(self._notation.key))
        return found is not None and (found.start(1) > 0 or types == {"object"})

    def _array_goes_on(self) -> Reading[bool]:
        mark = yield from self._scanner.accept_spaced("]", ",")
        yield from self._scanner.spaces()
        ends = (yield from self._scanner.peek()) in "})" or (yield from self.key()) is not None
        return mark == "]" or (mark == "," and not ends)

    def _scalar(self, sink: Sink, types: Set[str]) -> Reading[None]:
        scanner, start = self._scanner, self._scanner.offset
        if quote := (yield from self._opening_quote()):
            yield from self._string(quote, sink)
            return
        if word := (yield from scanner.match(_SCALAR)):
            if types and "string" not in types:
                yield from scanner.accept('"')
            if (value := scalar_json(word[0])) and (yield from self.ending_after_quote()):
                sink("" if scanner.ran_out and scanner.offset == scanner.length else value)
                return
            scanner.seek(start)
        if scanner.ran_out:
            scanner.seek(scanner.length)
        else:
            self.saw_bare_text = True
            yield from self._string("", sink)

    def _opening_quote(self) -> Reading[str | None]:
        if self._notation.python and (raw := (yield from self._scanner.accept('r"', "r'"))):
            self._scanner.seek(self._scanner.offset - 1)
            return raw[0] + str((yield from self._scanner.accept(*self._notation.quotes)))
        return (yield from accept_similar(self._scanner, self._notation.quotes))

    def _string(self, opener: str, sink: Sink) -> Reading[bool]:
        scanner, quote = self._scanner, opener.removeprefix("r")
        escapes = opener == quote and not (quote and quote == self._notation.raw_quote)

        def reader(sink: Sink) -> StringReader:
            return StringReader(scanner, self._notation, self, quote, sink, escapes=escapes)

        sink('"')
        start = scanner.offset
        if (yield from scanner.accept(quote)) and not (yield from self.ending_after_quote()):
            # The opening quote is doubled, unless the string reads well with a quote in front.
            scanner.seek(start)
            trial = reader(lambda _: None)
            yield from trial.read()
            start += 0 if trial.sure else len(quote)
        scanner.seek(start)
        whole = yield from reader(sink).read()
        sink('"' if whole else "")
        return whole

    def _ending(self) -> Reading[Ending]:
        scanner, inner = self._scanner, self._open[-1]
        start = scanner.offset
        yield from scanner.spaces()
        spaced, char = scanner.offset > start, (yield from scanner.peek())
        if char == inner.closer or (char == "," and not inner.is_object):
            return Ending.SURE
        if (yield from self._markup()):
            return Ending.SURE
        if spaced and (yield from scanner.accept("// ", "# ")):
            return Ending.MAYBE
        yield from scanner.match(_JUNK)
        yield from scanner.spaces()
        follows = yield from scanner.peek()
        key = yield from self.key()
        if key is not None and (char == "," or key in self._unused):
            return Ending.SURE
        next_item = (
            spaced and (key is not None or not inner.is_object) and follows in "\"'<-0123456789"
        )
        return Ending.MAYBE if char in ",;}])" or next_item else Ending.NO


def property_names(parameters: Schema) -> tuple[str, ...]:
    properties = parameters.get("properties")
    return tuple(properties) if isinstance(properties, Mapping) else ()


def scalar_json(word: str) -> str | None:
    """The JSON for a finite number, or for a constant in JSON's or Python's spelling."""
    if word.lower() in _WORDS:
        return _WORDS[word.lower()]
    try:
        return word if word[-1:].isdigit() and math.isfinite(json.loads(word)) else None
    except (ValueError, OverflowError, TypeError):
        return None
