"""Reads a call whose arguments stand between tags, even if a tag is missing or misspelt."""

import re
from dataclasses import dataclass
from functools import cached_property

import regex

from ds4.chat.output.scanner import Markers, Reading
from ds4.chat.tools import schemas
from ds4.chat.tools.bare_values import BareValue
from ds4.chat.tools.markup import OpenValue, accept_similar, accept_similar_spaced, is_tag
from ds4.chat.tools.notation import Notation, escape
from ds4.chat.tools.site import CallSite
from ds4.chat.tools.values import property_names

SAYS_STRING, SAYS_OTHER = '" string="true">', '" string="false">'
_BEFORE_NAME = ('name="', "name=", '"', "'", "=")
_TAG_END = regex.compile(r"""["'=>\]]{1,4}""")
_KEY = regex.compile(r"""[^"'<>=\n]{1,256}""")
_SAYS = regex.compile(r"""[" ][^<>\n]{0,24}>|["' ]{0,3}str\w{0,6}="?(?:true|false)"|>""")
_WORD = re.compile(r"\w")


@dataclass(frozen=True, kw_only=True)
class Tags:
    """A `TaggedCalls` format's markup, without the whitespace around it."""

    name_close: str
    key_open: str
    key_close: str
    value_open: str
    value_close: str
    padding: str
    opening: tuple[str, ...]
    closing: tuple[str, ...]
    notation: Notation

    @cached_property
    def all(self) -> tuple[str, ...]:
        inner = filter(is_tag, (self.key_close, self.value_open))
        outer = filter(is_tag, (*self.closing, *self.opening))
        return (self.key_open, self.value_close, *inner, *outer)

    @cached_property
    def signs(self) -> Markers:
        """What a tag inside a value starts with, even if it has lost its first character."""
        starts = {tag[0] for tag in self.all} | {self.value_close[1:]}
        return Markers(*starts, *(self.padding + start for start in starts))


class TagReader:
    def __init__(self, tags: Tags, site: CallSite) -> None:
        self._tags, self._site, self._scanner = tags, site, site.scanner
        self._keys: tuple[str, ...] = ()
        self._used: list[str] = []

    def read_call(self) -> Reading[bool]:
        """Reads from the name to the last argument. False, with no call, if it is none."""
        site, scanner, builder = self._site, self._scanner, self._site.builder
        name = yield from self._read_name()
        if name is None:
            return False
        if (yield from scanner.look(scanner.accept_spaced("{"))):
            return (yield from site.read_arguments(name, self._tags.notation))
        parameters = site.parameters(name)
        self._keys = property_names(parameters)
        while found := (yield from self._next_key()):
            key, says_string = found
            types = schemas.parameter_types(parameters, key)
            if says_string and (not types or "string" in types):
                types = frozenset(["string"])
            if not self._used:
                builder.start_call(name)
            builder.add_arguments(f'{", " if self._used else "{"}"{escape(key)}": ')
            self._used.append(key)
            value = BareValue(types, builder.add_arguments)
            if not (yield from self._read_value(OpenValue(scanner, value.write))):
                return True
            value.end()
        if not self._used:
            if not (yield from scanner.look(self._call_ends())) and not scanner.ran_out:
                return False
            builder.start_call(name)
            builder.add_arguments("{")
        if scanner.ran_out and not (yield from scanner.look(self._closing_tag())):
            scanner.seek(scanner.length)
        else:
            builder.add_arguments("}")
            builder.end_call()
        return True

    def _read_name(self) -> Reading[str | None]:
        site, scanner = self._site, self._scanner
        while (yield from scanner.accept_spaced(*_BEFORE_NAME)):
            pass
        name = site.tool_name((yield from site.word()))
        closed = yield from accept_similar_spaced(scanner, [self._tags.name_close])
        yield from scanner.match(_TAG_END)
        if closed:
            return name
        follows = yield from scanner.look(accept_similar_spaced(scanner, (*self._tags.all, "{")))
        known = name in site.builder.tools
        exact = follows not in (None, "{") and not self._tags.name_close
        return name if exact or (known and follows) else None

    def _next_key(self) -> Reading[tuple[str, bool] | None]:
        """Reads up to the next value. Returns its key, and whether the tag calls it a string."""
        scanner, tags = self._scanner, self._tags
        while True:
            start, opened = scanner.offset, False
            while (tag := (yield from self._tag())) in (tags.key_open, tags.value_close):
                opened |= tag == tags.key_open
                start = start if opened else scanner.offset
            if tag is None and (found := (yield from self._read_key(opened=opened))):
                return found
            scanner.seek(start)
            if opened or tag in tags.closing or not (yield from self._skip_to_key()):
                return None

    def _skip_to_key(self) -> Reading[bool]:
        """Skips stray punctuation before an argument, and shows stray words as text."""
        scanner, tags, start = self._scanner, self._tags, self._scanner.offset
        stray, tag = yield from scanner.head(Markers(tags.key_open, *tags.closing, *tags.opening))
        has_words = _WORD.search(stray) is not None
        if (
            tag is None
            or not stray.strip()
            or (has_words and (tag != tags.key_open or not self._used))
        ):
            scanner.seek(start)
            return False
        self._site.builder.add_text(stray if has_words else "")
        scanner.seek(start + len(stray))
        return True

    def _read_key(self, *, opened: bool) -> Reading[tuple[str, bool] | None]:
        """If either of a key's tags is missing, the key must be one that the tool lists."""
        scanner, tags = self._scanner, self._tags
        while (yield from scanner.accept_spaced(*_BEFORE_NAME)):
            pass
        yield from scanner.spaces()
        start = scanner.offset
        listed = yield from scanner.accept(*sorted(self._keys, key=len, reverse=True))
        if not listed or _KEY.match((yield from scanner.peek())):
            scanner.seek(start)
            yield from scanner.match(_KEY)
        key = scanner.text(start).strip()
        ends = [tags.key_close] if tags.key_close else [SAYS_STRING, SAYS_OTHER]
        end = yield from accept_similar(scanner, ends)
        if not end and not tags.key_close:
            end = yield from self._misspelt_says(ends)
        if not end and key not in self._keys and listed and opened:
            key = listed
            scanner.seek(start + len(listed))
        if not key or (not (end and opened) and not (key in self._keys and (end or opened))):
            return None
        yield from self._skip_to_value(key, closed=end is not None)
        return None if scanner.ran_out else (key, end == SAYS_STRING)

    def _misspelt_says(self, ends: list[str]) -> Reading[str | None]:
        """Reads the rest of a tag that should say whether its value is a string."""
        found = yield from self._scanner.match(_SAYS)
        return ends["true" not in found[0]] if found else None

    def _skip_to_value(self, key: str, *, closed: bool) -> Reading[None]:
        scanner, tags = self._scanner, self._tags
        start = scanner.offset
        # Stray punctuation is told from the value's own by the padding that follows it.
        stray = yield from scanner.match(_TAG_END)
        if stray and closed and not (yield from scanner.look(scanner.accept(tags.padding))):
            scanner.seek(start)
        repeats = [tags.key_close, tags.key_open + key + tags.key_close] if tags.key_close else []
        while (yield from scanner.accept_spaced(*filter(is_tag, repeats))):
            pass
        if tags.value_open and (yield from accept_similar_spaced(scanner, [tags.value_open])):
            yield from scanner.accept(tags.value_open)
        yield from scanner.accept(tags.padding)

    def _read_value(self, value: OpenValue) -> Reading[bool]:
        """False if a limit cut the value.

        A value can hold whole arguments, as a file about tool calls does. Their tags pair up.
        """
        scanner, tags, nested = self._scanner, self._tags, 0
        while not value.ended and (sign := (yield from scanner.until(tags.signs, value.write))):
            start = scanner.offset - len(sign)
            scanner.seek(start)
            padded = yield from scanner.accept(tags.padding)
            before = scanner.offset
            tag = yield from accept_similar(scanner, tags.all)
            after, exact = scanner.offset, scanner.text(before) == tag
            if tag == tags.value_close:
                follows = yield from scanner.look(self._after_value())
                if follows == "call" and exact and not nested:
                    value.end(after)
                elif follows or (exact and not nested):
                    value.may_end(after, despite_cut=follows == "text" and exact and not nested)
                nested -= exact and nested > 0
            elif tag == tags.key_open:
                found = yield from scanner.look(self._read_key(opened=True))
                unused = found and found[0] not in self._used and found[0] in (self._keys or found)
                if unused and (padded or not tags.padding or (yield from self._line_ends())):
                    value.may_end(before)
                nested += exact
            elif tag in tags.closing:
                scanner.seek(before)
                if (yield from self._after_value()) == "call":
                    value.may_end(before)
            elif tag is None and (yield from scanner.look(scanner.accept_end(tags.value_close))):
                value.may_end(scanner.length)
            scanner.seek(max(after, before + 1))
            value.write(scanner.text(start))
        return value.finish()

    def _line_ends(self) -> Reading[bool]:
        """Whether the tag whose start was just read is the last thing on its line."""
        text, _ = yield from self._scanner.look(self._scanner.head(Markers("\n")))
        return text.find(">") == len(text) - 1

    def _after_value(self) -> Reading[str | None]:
        """What follows: the rest of the "call", its end and then "text", or neither."""
        scanner, tags, closed = self._scanner, self._tags, False
        while not (yield from scanner.accept_end(*tags.all)):
            if closed and (yield from scanner.accept_spaced(*self._site.turn_ends)):
                break
            tag = yield from self._tag()
            if tag in tags.opening or (tag == tags.key_open and not closed):
                return "call"
            if tag not in tags.closing and (closed or tag != tags.value_close):
                return "text" if closed else None
            closed |= tag in tags.closing
        return "call"

    def _call_ends(self) -> Reading[bool]:
        ends = yield from self._scanner.accept_end(*self._tags.all)
        return ends or (yield from self._tag()) in (*self._tags.closing, *self._tags.opening)

    def _closing_tag(self) -> Reading[bool]:
        return (yield from self._tag()) in self._tags.closing

    def _tag(self) -> Reading[str | None]:
        return (yield from accept_similar_spaced(self._scanner, self._tags.all))
