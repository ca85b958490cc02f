"""Formats that name the tool in a head of their own, and follow it with JSON arguments."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass

from ds4.chat.grammar.lark import Grammar, Schema, quote
from ds4.chat.output.scanner import Markers, Reading
from ds4.chat.tools.base import CallFormat, CallSite
from ds4.chat.tools.json_text import read_arguments
from ds4.chat.tools.schemas import as_object


@dataclass(frozen=True, kw_only=True)
class HeadedCalls(CallFormat):
    before_name: str = ""
    head_end: str

    def write_call(self, name: str, key: str, value: str, id: str) -> str:
        return self._write_head(name, id) + self.head_end + json.dumps({key: value})

    def call_rule(self, grammar: Grammar, name: str, parameters: Schema) -> str:
        arguments = grammar.json(as_object(parameters))
        return grammar.rule(f"{self._head_rule(name)} {quote(self.head_end)} {arguments}")

    def read_call(self, site: CallSite) -> Reading[bool]:
        head, ended = yield from site.scanner.head(Markers(self.head_end.strip()))
        name, id_suffix = self._read_head(head.strip().removeprefix(self.before_name))
        if not ended or not site.is_name(name):
            return False
        site.reply.start_call(name, id_suffix)
        if (yield from read_arguments(site.scanner, site.reply.add_arguments)):
            site.reply.end_call()
        return True

    def _write_head(self, name: str, id: str) -> str:
        return self.before_name + name

    def _head_rule(self, name: str) -> str:
        return quote(self.before_name + name)

    def _read_head(self, head: str) -> tuple[str, str]:
        """The name, and what the call's id must end with."""
        return head, ""


@dataclass(frozen=True, kw_only=True)
class KimiCalls(HeadedCalls):
    """The head is the call's id: the name, and the call's number in the conversation."""

    def history_id(self, id: str, name: str, ordinal: int) -> str:
        return f"{self.before_name}{name}:{ordinal}"

    def _write_head(self, name: str, id: str) -> str:
        return id

    def _head_rule(self, name: str) -> str:
        return f"{quote(f'{self.before_name}{name}:')} /[0-9]{{1,5}}/"

    def _read_head(self, head: str) -> tuple[str, str]:
        return re.sub(r":\d+$", "", head), ""


@dataclass(frozen=True, kw_only=True)
class MistralCalls(HeadedCalls):
    """Ids are nine letters or digits. Some models write their own, which then ends ours."""

    id_marker: str = ""

    def history_id(self, id: str, name: str, ordinal: int) -> str:
        return _nine_characters(id)

    def _write_head(self, name: str, id: str) -> str:
        return name + (self.id_marker + id if self.id_marker else "")

    def _head_rule(self, name: str) -> str:
        return quote(name + self.id_marker) + (" /[a-zA-Z0-9]{9}/" if self.id_marker else "")

    def _read_head(self, head: str) -> tuple[str, str]:
        name, _, id = head.partition("[CALL_ID]")
        return name, _nine_characters(id) if id else ""


@dataclass(frozen=True, kw_only=True)
class HarmonyCalls(HeadedCalls):
    """A message with a recipient. The harmony reader reads these, as it does every message."""

    @property
    def markers(self) -> tuple[str, ...]:
        return (*super().markers, "<|constrain|>")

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


def _nine_characters(id: str) -> str:
    return re.sub("[^a-zA-Z0-9]", "", id)[-9:].rjust(9, "0")
