"""Gemma 4's format: like JSON, but with bare keys, and unescaped strings between two tokens."""

import json
from collections.abc import Mapping
from dataclasses import dataclass

from ds4.chat.grammar.lark import Grammar, Schema, SchemaError, quote
from ds4.chat.output.scanner import Markers, Reading, Scanner, Sink
from ds4.chat.tools import schemas
from ds4.chat.tools.base import CallFormat, CallSite
from ds4.chat.tools.json_text import escape
from ds4.chat.tools.values import to_json

_QUOTE = '<|"|>'
_CLOSERS = {"{": "}", "[": "]"}
_AFTER_VALUE = (",", "}", "]")


@dataclass(frozen=True, kw_only=True)
class GemmaCalls(CallFormat):
    def write_call(self, name: str, key: str, value: str, id: str) -> str:
        return f"call:{name}{_write({key: value})}"

    def call_rule(self, grammar: Grammar, name: str, parameters: Schema) -> str:
        arguments = _Values(grammar, parameters).rule({"type": "object", **parameters})
        return grammar.rule(f"{quote(f'call:{name}')} {arguments}")

    def read_call(self, site: CallSite) -> Reading[bool]:
        head, ended = yield from site.scanner.head(Markers("{"))
        before, _, name = head.strip().partition("call:")
        if before or not ended or not site.is_name(name):
            return False
        site.reply.start_call(name)
        if (yield from self._read_object(site.scanner, site.reply.add_arguments)):
            site.reply.end_call()
        return True

    def _read_object(self, scanner: Scanner, sink: Sink) -> Reading[bool]:
        """Writes JSON for the object whose brace was just read. False if a limit cut it."""
        closers, comma = ["}"], ""
        sink("{")
        while closers:
            yield from scanner.spaces()
            mark = yield from scanner.accept(*_AFTER_VALUE, self.close)
            if mark == self.close or (scanner.exhausted and not mark):
                if not mark and scanner.cut:
                    return False
                sink("".join(reversed(closers)))
                break
            if mark:
                if mark != ",":
                    sink(closers.pop())
                    comma = ", "
                continue
            if closers[-1] == "}":
                key, ended = yield from _read_key(scanner)
                if not ended:
                    continue
                comma += f'"{escape(key)}": '
            sink(comma)
            comma = ", "
            opened = yield from scanner.accept_spaced(_QUOTE, *_CLOSERS)
            if opened == _QUOTE:
                yield from self._read_string(scanner, sink)
            elif opened:
                sink(opened)
                closers.append(_CLOSERS[opened])
                comma = ""
            else:
                yield from self._read_word(scanner, sink)
        return True

    def _read_string(self, scanner: Scanner, sink: Sink) -> Reading[None]:
        sink('"')
        while (yield from scanner.until(Markers(_QUOTE), lambda text: sink(escape(text)))):
            # The quote is part of the string unless the call goes on after it.
            start = scanner.offset
            if (yield from scanner.accept_spaced(*_AFTER_VALUE, self.close)) or scanner.exhausted:
                scanner.rewind(start)
                break
            sink(escape(_QUOTE))
        if not (scanner.cut and scanner.exhausted):
            sink('"')

    def _read_word(self, scanner: Scanner, sink: Sink) -> Reading[None]:
        parts: list[str] = []
        end = yield from scanner.until(Markers(*_AFTER_VALUE, self.close), parts.append)
        scanner.rewind(scanner.offset - len(end or ""))
        if end or not scanner.cut:
            word = "".join(parts).strip()
            sink(to_json(word.removeprefix('"').removesuffix('"'), set()))


def _read_key(scanner: Scanner) -> Reading[tuple[str, str | None]]:
    quoted = yield from scanner.accept(_QUOTE, '"')
    key, ended = yield from scanner.head(Markers(f"{quoted or ''}:"))
    return key.strip(), ended


def _write(value: object) -> str:
    if isinstance(value, str):
        return _QUOTE + value + _QUOTE
    if isinstance(value, Mapping):
        return "{" + ",".join(f"{key}:{_write(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return f"[{','.join(map(_write, value))}]"
    return json.dumps(value)


class _Values:
    """Grammar rules for the values of one tool's schema."""

    def __init__(self, grammar: Grammar, root: Schema) -> None:
        self._grammar, self._root = grammar, root
        self._rules: dict[str, str] = {}

    def rule(self, schema: object) -> str:
        key = repr(schema)
        if key not in self._rules:
            name = self._rules[key] = self._grammar.reserve()
            options = [self._branch(each) for each in schemas.branches(schema, self._root)]
            if not any(options):
                raise SchemaError("enum or anyOf allows no value")
            self._grammar.define(name, " | ".join(filter(None, options)))
        return self._rules[key]

    def _branch(self, branch: Schema) -> str:
        if (values := schemas.listed_values(branch)) is not None:
            return " | ".join(quote(_write(value)) for value in values)
        match branch.get("type"):
            case None:
                kinds = ["string", "number", "boolean", "null", "array", "object"]
                return self.rule({**branch, "type": kinds})
            case "string":
                return f"{quote(_QUOTE)} {schemas.raw_string_rule(self._grammar, branch, _QUOTE)}"
            case "array":
                return self._array(branch)
            case "object":
                return self._object(branch)
            case _:
                return self._grammar.json(schemas.rooted(branch, self._root))

    def _array(self, branch: Schema) -> str:
        schemas.refuse_others(branch, "items", "minItems", "maxItems")
        fewest, most = schemas.bounds(branch, "minItems", "maxItems")
        if most == 0:
            return '"[]"'
        item = self.rule(branch.get("items", {}))
        more = f'("," {item}){{{max(fewest - 1, 0)},{"" if most is None else most - 1}}}'
        return f'"[" ({item} {"" if most == 1 else more}){"" if fewest else "?"} "]"'

    def _object(self, branch: Schema) -> str:
        members = schemas.members(branch)
        others = branch.get("additionalProperties", "properties" not in branch)
        if not members and others is not False:
            member = f'/[a-zA-Z_][a-zA-Z0-9_.-]{{0,63}}/ ":" {self.rule(others)}'
            return f'"{{" ({member} ("," {member})*)? "}}"'
        # Built from the last member back. The template sorts keys, so the model does too.
        opening = following = '""'
        for key, schema, required in sorted(members, key=lambda each: each[0].lower())[::-1]:
            member = f"{quote(key + ':')} {self.rule(schema)}"
            skipped = "" if required else f" | {opening}"
            opening = self._grammar.rule(f"{member} {following}{skipped}")
            following = self._grammar.rule(f'("," {member}){"" if required else "?"} {following}')
        return f'"{{" {opening} "}}"'
