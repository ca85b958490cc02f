"""Builds a call format from the text that a template wrote for the probe calls.

The text is a head, a call, what lies between two calls, a second call, and a tail. The inside of
a call decides the kind of format, and comparing the other three parts gives its markers.
"""

import json
import re
from collections.abc import Callable, Container, Iterator
from dataclasses import dataclass, replace
from typing import Any

from ds4.chat.discovery.markup import TAG, between, common_end, common_start, is_tag, pieces
from ds4.chat.discovery.probes import ID_STEM, KEY, NAME, OTHER_KEY, OTHER_VALUE, VALUE
from ds4.chat.tools.base import CallFormat
from ds4.chat.tools.gemma import GemmaCalls
from ds4.chat.tools.headed import HeadedCalls, IdFirstCalls
from ds4.chat.tools.objects import ObjectCalls
from ds4.chat.tools.python import PythonCalls
from ds4.chat.tools.reading.tags import SAYS_STRING
from ds4.chat.tools.tagged import TaggedCalls

ARGUMENTS = {KEY: VALUE, OTHER_KEY: OTHER_VALUE}
"""What each call in the text must have been given."""

_PYTHON_CALL = re.compile(rf"{NAME}(?P<after_name>[.\w]*)\({KEY}=.*?{OTHER_VALUE}.\)", re.DOTALL)
_GEMMA_CALL = re.compile(rf"call:{NAME}\{{{KEY}:(?P<quote>\S+){VALUE}.*?{OTHER_VALUE}(?P=quote)\}}")
_TAGGED_CALL = re.compile(rf"{NAME}.+?{KEY}.+?{VALUE}.+?{OTHER_KEY}.+?{OTHER_VALUE}", re.DOTALL)
_ID_BEFORE_NAME = re.compile(rf"{ID_STEM}\d(?P<id_end>{TAG})$")
_CLOSERS = {"[": "]", "{": "}", "`": "`"}


@dataclass(frozen=True)
class _Call:
    """One call in the text, and a format that can read it but has no outer markers yet."""

    start: int
    end: int
    format: CallFormat


def learn_layouts(text: str, framing: Container[str]) -> Iterator[CallFormat]:
    """Formats that may have written `text`, which is a turn from its first call's markup on.

    `framing` holds the markers that end a turn or open the next one. The caller must check each
    format by reading with it.
    """
    kinds: tuple[Callable[[str, int], _Call | None], ...]
    kinds = (_object_call, _headed_call, _python_call, _gemma_call, _tagged_call)
    for find in kinds:
        if first := find(text, 0):
            format = _with_markers(text, first, find(text, first.end), framing)
            yield _with_outer_tag(format)


def _with_markers(
    text: str, first: _Call, second: _Call | None, framing: Container[str]
) -> CallFormat:
    head, tail = text[: first.start].lstrip(), text[(second or first).end :]
    middle = text[first.end : second.start] if second else ""
    if second is None or any(piece in framing for piece in pieces(middle)):
        # Each turn has one call, so nothing tells a call's markers from those of a turn's calls.
        close = _closing(head, text[first.end :], framing)
        return replace(first.format, open=head, close=close)
    close = common_start(middle, tail).rstrip()
    open = common_end(head, middle[len(close) :]).lstrip()
    section_open = head[: len(head) - len(open)]
    rest = tail[len(close) :]
    return replace(
        first.format,
        open=open,
        close=close,
        separator=middle[len(close) : len(middle) - len(open)],
        section_open=section_open,
        section_close=_closing(section_open, rest, framing),
    )


def _closing(opening: str, tail: str, framing: Container[str]) -> str:
    """The start of `tail` that closes `opening`. What follows it ends the turn."""
    opened = pieces(opening)
    # A tag is closed by a tag, and the name of a tag with attributes by a whole tag too.
    tags_left = sum(is_tag(piece) or piece == "<" for piece in opened)
    brackets = {_CLOSERS[piece] for piece in opened if piece in _CLOSERS}
    closing = ""
    for piece in pieces(tail):
        if is_tag(piece) and tags_left and piece not in framing:
            tags_left -= 1
        elif not (piece.isspace() or piece in brackets):
            break
        closing += piece
    return closing.rstrip()


def _object_call(text: str, offset: int) -> _Call | None:
    for start, end, members in _objects_around_value(text, offset):
        arguments_key = next((key for key in members if _is_arguments(members[key])), None)
        if arguments_key == NAME:
            return _Call(start, end, ObjectCalls(open="", name_key="", arguments_key=""))
        name_key = next((key for key in members if members[key] == NAME), None)
        if name_key and arguments_key:
            format = ObjectCalls(open="", name_key=name_key, arguments_key=arguments_key)
            return _Call(start, end, format)
    return None


def _headed_call(text: str, offset: int) -> _Call | None:
    for start, end, members in _objects_around_value(text, offset):
        name_start = text.rfind(NAME, offset, start)
        head_end = text[name_start + len(NAME) : start]
        if members == ARGUMENTS and name_start >= 0 and head_end:
            if id := _ID_BEFORE_NAME.search(text, offset, name_start):
                format = IdFirstCalls(open="", id_end=id["id_end"], head_end=head_end)
                return _Call(id.start(), end, format)
            return _Call(name_start, end, HeadedCalls(open="", head_end=head_end))
    return None


def _python_call(text: str, offset: int) -> _Call | None:
    found = _PYTHON_CALL.search(text, offset)
    return found and _Call(*found.span(), PythonCalls(open="", after_name=found["after_name"]))


def _gemma_call(text: str, offset: int) -> _Call | None:
    found = _GEMMA_CALL.search(text, offset)
    return found and _Call(*found.span(), GemmaCalls(open="", quote=found["quote"]))


def _tagged_call(text: str, offset: int) -> _Call | None:
    found = _TAGGED_CALL.search(text, offset)
    if found is None:
        return None
    after_name, after_key = between(found[0], NAME, KEY), between(found[0], KEY, VALUE)
    after_value = between(found[0], VALUE, OTHER_KEY)
    # The key's tag begins at the last bracket. Its attribute, if it has one, runs up to the key.
    key_open = after_value[after_value.rfind("<") :]
    closed = after_value.removesuffix(key_open)
    value_close = closed.strip()
    padding, _, gap = closed.partition(value_close or "\0")
    key_close, value_open = re.findall(r"^(\S*?>|.*)\s*(.*)", after_key.strip(), re.DOTALL)[0]
    if after_key == SAYS_STRING:  # The tag goes on to say whether the value is a string.
        key_close = value_open = ""
    if not (after_key and value_close and after_name.endswith(key_open)):
        return None
    format = TaggedCalls(
        open="",
        name_close=after_name.removesuffix(key_open).strip(),
        key_open=key_open,
        key_close=key_close,
        value_open=value_open,
        value_close=value_close,
        gap=gap,
        padding=padding,
    )
    return _Call(found.start(), found.end() + len(closed), format)


def _with_outer_tag(format: CallFormat) -> CallFormat:
    """Sets the tag around a whole call apart from what leads to the name.

    Models leave out one or the other, and the readers allow for that.
    """
    outer = re.match(rf"(?:{TAG})\s*", format.open)
    inner = format.open[outer.end() :] if outer else ""
    if outer and isinstance(format, TaggedCalls) and inner.startswith("<"):
        return replace(format, open=outer[0], name_open=inner)
    if outer and isinstance(format, HeadedCalls) and inner.strip():
        return replace(format, open=outer[0], before_name=inner)
    return format


def _objects_around_value(text: str, offset: int) -> Iterator[tuple[int, int, dict[str, Any]]]:
    """The JSON objects that hold the next probe value, innermost first, each with its span."""
    value_start = start = text.find(VALUE, offset)
    while start > offset and (start := text.rfind("{", offset, start)) >= 0:
        try:
            members, end = json.JSONDecoder().raw_decode(text, start)
        except ValueError:
            continue
        if end > value_start:
            yield start, end, members


def _is_arguments(value: object) -> bool:
    return value in (ARGUMENTS, json.dumps(ARGUMENTS))
