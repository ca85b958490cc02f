"""Formats that name the tool in a head of their own, and follow it with JSON arguments."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from string import digits

import regex

from ds4.chat.grammar.lark import Grammar, Schema, quote
from ds4.chat.output.scanner import Reading
from ds4.chat.tools.base import CallFormat, short_id
from ds4.chat.tools.reading.markup import accept_similar_spaced, is_tag, pieces
from ds4.chat.tools.reading.notation import Notation
from ds4.chat.tools.reading.site import CallSite
from ds4.chat.tools.schemas import as_object

_NUMBER = regex.compile(r":\d{0,9}")


@dataclass(frozen=True, kw_only=True)
class HeadedCalls(CallFormat):
    before_name: str = ""
    head_end: str

    def write_call(self, name: str, arguments: Mapping[str, object], id: str) -> str:
        return self._write_head(name, id) + self.head_end + self.write_arguments(arguments)

    def call_rule(self, grammar: Grammar, name: str, parameters: Schema) -> str:
        arguments = grammar.json(as_object(parameters))
        return grammar.rule(f"{self._head_rule(name)} {quote(self.head_end)} {arguments}")

    def read_call(self, site: CallSite) -> Reading[bool]:
        scanner, before = site.scanner, pieces(self.before_name)
        yield from scanner.spaces()
        # Without a tag in it, the text before the name is a namespace, and is read with the name.
        while any(map(is_tag, before)) and (yield from site.accept_markup(before)):
            pass
        name, id_suffix = yield from self._read_head(site)
        ended = not self.head_end.strip()
        while (yield from accept_similar_spaced(scanner, pieces(self.head_end))):
            ended = True
        # An offered tool needs no end to its head, if its arguments follow.
        opens = yield from scanner.look(scanner.accept_spaced("{"))
        if name is None or not (ended or (opens and name in site.builder.tools)):
            return False
        return (yield from site.read_arguments(name, self.notation, id_suffix=id_suffix))

    def _write_head(self, name: str, id: str) -> str:
        return self.before_name + name

    def _head_rule(self, name: str) -> str:
        return quote(self.before_name + name)

    def _read_head(self, site: CallSite) -> Reading[tuple[str | None, str]]:
        """The tool's name, and what the call's id must end with."""
        word = yield from site.word()
        return site.tool_name(word.removeprefix(self.before_name)), ""


@dataclass(frozen=True, kw_only=True)
class KimiCalls(HeadedCalls):
    """The head is the call's id: the name, and the call's number in the conversation."""

    def history_id(self, id: str, name: str, ordinal: int) -> str:
        return f"{self.before_name}{name}:{ordinal}"

    def _write_head(self, name: str, id: str) -> str:
        return id

    def _head_rule(self, name: str) -> str:
        return f"{quote(f'{self.before_name}{name}:')} /[0-9]{{1,5}}/"

    def _read_head(self, site: CallSite) -> Reading[tuple[str | None, str]]:
        word = (yield from site.word()).removeprefix(self.before_name)
        if word in site.builder.tools:
            yield from site.scanner.match(_NUMBER)
        # The colon before the number may be missing.
        name = site.tool_name(re.sub(r":+\d*$", "", word))
        shorter = site.tool_name(word.rstrip(digits))
        return (
            shorter if name not in site.builder.tools and shorter in site.builder.tools else name,
            "",
        )


@dataclass(frozen=True, kw_only=True)
class MistralCalls(HeadedCalls):
    """Ids are nine letters or digits. If the model writes an id, the client's id ends with it."""

    id_marker: str = ""
    short_ids: bool = True

    def _write_head(self, name: str, id: str) -> str:
        return name + (self.id_marker + id if self.id_marker else "")

    def _head_rule(self, name: str) -> str:
        return quote(name + self.id_marker) + (" /[a-zA-Z0-9]{9}/" if self.id_marker else "")

    def _read_head(self, site: CallSite) -> Reading[tuple[str | None, str]]:
        name, id = site.tool_name((yield from site.word())), ""
        if (
            self.id_marker
            and name
            and name not in site.builder.tools
            and name[:-9] in site.builder.tools
        ):
            name, id = name[:-9], name[-9:]
        while (yield from accept_similar_spaced(site.scanner, ["[CALL_ID]"])):
            id = yield from site.word()
        return name, short_id(id) if id else ""


@dataclass(frozen=True, kw_only=True)
class IdFirstCalls(HeadedCalls):
    """The model makes up an id before the name. The history shows the client's id instead."""

    id_end: str

    def calls_start(self, text: str, start: int, end: int) -> int:
        return -1  # The sampled text is not replayed, because its id would match no result.

    def _write_head(self, name: str, id: str) -> str:
        return id + self.id_end + name

    def _head_rule(self, name: str) -> str:
        return f"/[a-zA-Z0-9_-]{{1,64}}/ {quote(self.id_end + name)}"

    def _read_head(self, site: CallSite) -> Reading[tuple[str | None, str]]:
        word, after_id = (yield from site.word()), False
        while (yield from site.accept_markup([self.id_end])):
            word, after_id = (yield from site.word()), True
        return site.tool_name(word) if after_id or word in site.builder.tools else None, ""


@dataclass(frozen=True, kw_only=True)
class HarmonyCalls(HeadedCalls):
    """A message with a recipient. The harmony reader reads these, as it does every message."""

    @property
    def markers(self) -> tuple[str, ...]:
        return (*super().markers, "<|constrain|>")

    @cached_property
    def notation(self) -> Notation:
        return Notation(ends=("<|call|>", "<|end|>", "<|start|>"))

    def signature(self, name: str, key: str, value: str, id: str) -> str:
        return f"to=functions.{name}<|channel|>"

    def calls_start(self, text: str, start: int, end: int) -> int:
        author = "<|start|>assistant"
        found = text.rfind(author, start, end)
        return found + len(author) if found >= 0 else -1

    def call_rule(self, grammar: Grammar, name: str, parameters: Schema) -> str:
        # Templates put the recipient before the channel, and models mostly after it.
        to, channel = quote(f" to=functions.{name}"), quote("<|channel|>commentary")
        kind = '(" json" | " <|constrain|>json" | "<|constrain|>json")?'
        arguments = grammar.json(as_object(parameters))
        return grammar.rule(f'({to} {channel} | {channel} {to}) {kind} "<|message|>" {arguments}')

    def calls_rule(self, grammar: Grammar, calls: Sequence[str], *, single: bool) -> str:
        return grammar.rule(" | ".join(calls))
