"""Reads a call whose arguments stand between tags, even if a tag is missing or misspelt."""

import re
from difflib import get_close_matches
from typing import TYPE_CHECKING

import regex

from ds4.chat.grammar.lark import properties
from ds4.chat.output.scanner import Markers, Reading
from ds4.chat.tools.reading.bare_values import BareValue
from ds4.chat.tools.reading.markup import OpenValue, accept_similar, accept_similar_spaced, is_tag
from ds4.chat.tools.reading.notation import escape
from ds4.chat.tools.reading.site import CallSite

if TYPE_CHECKING:
    from ds4.chat.tools.tagged import TaggedCalls

SAYS_STRING, SAYS_OTHER = '" string="true">', '" string="false">'
_BEFORE_NAME = ('name="', "name=", '"', "'", "=")
_TAG_END = regex.compile(r"""["'=>\]]{1,4}""")
_KEY = regex.compile(r"""[^"'<>=\n]{1,256}""")
_TAG_LIMITS = Markers(">", "\n")
WORDS = re.compile(r"\w[\w.-]*")
_ATTRIBUTE = re.compile(r"\w+=")


class TagReader:
    def __init__(self, tags: "TaggedCalls", site: CallSite) -> None:
        self._tags, self._site, self._scanner = tags, site, site.scanner
        self._keys: tuple[str, ...] = ()
        self._used: list[str] = []
        self._padded = False

    def read_call(self) -> Reading[bool]:
        """Reads from the name to the last argument. False, with no call, if it is none."""
        site, scanner, builder = self._site, self._scanner, self._site.builder
        name = yield from self._read_name()
        if name is None:
            return False
        if (yield from scanner.look(scanner.accept_spaced("{"))):
            return (yield from site.read_arguments(name, self._tags.notation))
        parameters = site.parameters(name)
        self._keys = tuple(properties(parameters))
        while found := (yield from self._next_key()):
            key, says_string = found
            if not self._used:
                builder.start_call(name)
            builder.add_arguments(f'{", " if self._used else "{"}"{escape(key)}": ')
            self._used.append(key)
            value = BareValue(parameters, key, builder.add_arguments, says_string=says_string)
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
        follows = yield from scanner.look(
            accept_similar_spaced(scanner, (*self._tags.all_tags, "{"))
        )
        known = name in site.builder.tools
        exact = follows not in (None, "{") and not self._tags.name_close
        return name if exact or (known and follows) else None

    def _next_key(self) -> Reading[tuple[str, bool] | None]:
        """Reads up to the next value. Returns its key, and whether the tag calls it a string."""
        scanner, tags = self._scanner, self._tags
        while True:
            while (tag := (yield from scanner.look(self._tag()))) == tags.value_close:
                yield from self._tag()
            if tag in tags.closing or tag in tags.opening:
                return None
            if found := (yield from self._read_key()):
                return found
            if tag == tags.key_tag or not (yield from self._skip_to_key()):
                return None

    def _skip_to_key(self) -> Reading[bool]:
        """Skips stray punctuation before an argument, and shows stray words as text."""
        scanner, tags, start = self._scanner, self._tags, self._scanner.offset
        stray, tag = yield from scanner.head(Markers(tags.key_tag, *tags.closing, *tags.opening))
        has_words = WORDS.search(stray) is not None
        if (
            tag is None
            or not stray.strip()
            or (has_words and (tag != tags.key_tag or not self._used))
        ):
            scanner.seek(start)
            return False
        self._site.builder.add_text(stray if has_words else "")
        scanner.seek(start + len(stray))
        return True

    def _read_key(self) -> Reading[tuple[str, bool] | None]:
        scanner, start = self._scanner, self._scanner.offset
        for attempt in (self._well_formed_key, self._key_among_markup, self._key_after_tag):
            yield from scanner.spaces()
            if found := (yield from attempt()):
                yield from self._skip_to_value(found[0])
                if not scanner.ran_out:
                    return found
            scanner.seek(start)
        return None

    def _well_formed_key(self) -> Reading[tuple[str, bool] | None]:
        scanner = self._scanner
        key = (yield from scanner.accept(self._tags.key_tag)) and (yield from scanner.match(_KEY))
        end = key and (yield from scanner.accept(*self._key_ends))
        return (key[0].strip(), end == SAYS_STRING) if key and end else None

    def _key_among_markup(self) -> Reading[tuple[str, bool] | None]:
        """Reads up to a `>`, if the words there are one unused parameter and parts of tags."""
        scanner, tags = self._scanner, self._tags
        if tags.key_tag.endswith(">") and (yield from accept_similar(scanner, [tags.key_tag])):
            yield from scanner.accept(tags.key_tag)
        text, end = yield from scanner.head(_TAG_LIMITS)
        words = WORDS.findall(_ATTRIBUTE.sub(" ", text))
        keys = [word for word in words if word in self._keys and word not in self._used]
        if end != ">" or len(keys) != 1 or tags.value_close[:-1] in text:
            return None
        if tags.value_open and text.endswith(tags.value_open[:-1]):
            words.pop()
        is_markup = all(word in keys or get_close_matches(word, tags.key_words) for word in words)
        return (keys[0], "true" in words) if is_markup else None

    def _key_after_tag(self) -> Reading[tuple[str, bool] | None]:
        """Reads a key whose tags are misspelt. If the second is missing, the key must be listed."""
        scanner = self._scanner
        opened = yield from accept_similar(scanner, [self._tags.key_tag])
        while (yield from scanner.accept(self._tags.key_tag, *_BEFORE_NAME, " ")):
            pass
        start = scanner.offset
        key = yield from scanner.match(_KEY)
        if not (opened and key):
            return None
        unclosed = () if self._tags.key_close else (SAYS_STRING[:-1], SAYS_OTHER[:-1])
        if end := (yield from accept_similar(scanner, (*unclosed, *self._key_ends))):
            return key[0].strip(), "true" in end
        listed = max(filter(key[0].startswith, self._keys), key=len, default="")
        scanner.seek(start + len(listed))
        yield from scanner.accept(self._tags.key_close[:-1])
        return (listed, False) if listed else None

    @property
    def _key_ends(self) -> tuple[str, ...]:
        return (self._tags.key_close,) if self._tags.key_close else (SAYS_STRING, SAYS_OTHER, '">')

    def _skip_to_value(self, key: str) -> Reading[None]:
        scanner, tags = self._scanner, self._tags
        start = scanner.offset
        # Stray punctuation is told from the value's own by the padding that follows it.
        stray = yield from scanner.match(_TAG_END)
        if stray and not (yield from scanner.look(scanner.accept(tags.padding))):
            scanner.seek(start)
        repeats = [tags.key_close, tags.key_tag + key + tags.key_close] if tags.key_close else []
        while (yield from scanner.accept_spaced(*filter(is_tag, repeats))):
            pass
        if tags.value_open and (yield from accept_similar_spaced(scanner, [tags.value_open])):
            yield from scanner.accept(tags.value_open)
        elif tags.value_open:
            yield from scanner.accept(tags.gap)
        self._padded = (yield from scanner.accept(tags.padding)) is not None

    def _read_value(self, value: OpenValue) -> Reading[bool]:
        """False if a limit cut the value.

        A value can hold whole arguments, as a file about tool calls does. Their tags pair up.
        """
        scanner, tags, nested, padded = self._scanner, self._tags, 0, self._padded
        # Models also close a value as XML would, with its key. A value that opens one is XML.
        key = self._used[-1]
        named_close: tuple[str, ...] = (f"</{key}>",)
        while not value.ended and (sign := (yield from scanner.until(tags.signs, value.write))):
            start = scanner.offset - len(sign)
            scanner.seek(start)
            lead = (yield from scanner.accept(*tags.leads)) or ""
            before = scanner.offset
            tag = yield from accept_similar(scanner, tags.all_tags)
            if tag is None and (yield from scanner.accept(*named_close)):
                tag = tags.value_close
            elif tag is None and (yield from scanner.look(scanner.accept(f"<{key}>", f"<{key} "))):
                named_close = ()
            after, exact = scanner.offset, scanner.text(before) == tag
            if tag == tags.value_close:
                value.write(lead.removesuffix(tags.padding))
                start += len(lead.removesuffix(tags.padding))
                follows = yield from scanner.look(self._after_value())
                if follows == "call" and exact and not nested:
                    value.end(after)
                elif follows or (exact and not nested):
                    value.may_end(after, despite_cut=follows == "text" and exact and not nested)
                nested -= exact and nested > 0
            elif tag == tags.key_tag:
                scanner.seek(before)
                found = yield from scanner.look(self._read_key())
                unused = found and found[0] not in self._used and found[0] in (self._keys or found)
                if unused and (lead or not padded or (yield from self._line_ends())):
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
        """Whether the tag that starts here is the last thing on its line."""
        text, _ = yield from self._scanner.look(self._scanner.head(Markers("\n")))
        return text.find(">") == len(text) - 1

    def _after_value(self) -> Reading[str | None]:
        """What follows: the rest of the "call", its end and then "text", or neither."""
        scanner, tags, closed = self._scanner, self._tags, False
        while not (yield from scanner.accept_end(*tags.all_tags)):
            if closed and (yield from scanner.accept_spaced(*self._site.turn_ends)):
                break
            tag = yield from scanner.look(self._tag())
            if tag is None and not closed and (yield from self._read_key()):
                break
            yield from self._tag()
            if tag in tags.opening or (tag == tags.key_tag and not closed):
                return "call"
            if tag not in tags.closing and (closed or tag != tags.value_close):
                return "text" if closed else None
            closed |= tag in tags.closing
        return "call"

    def _call_ends(self) -> Reading[bool]:
        ends = yield from self._scanner.accept_end(*self._tags.all_tags)
        return ends or (yield from self._tag()) in (*self._tags.closing, *self._tags.opening)

    def _closing_tag(self) -> Reading[bool]:
        return (yield from self._tag()) in self._tags.closing

    def _tag(self) -> Reading[str | None]:
        return (yield from accept_similar_spaced(self._scanner, self._tags.all_tags))
