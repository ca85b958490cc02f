"""Formats that put each argument between tags, with strings unescaped."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

from ds4.chat.grammar.lark import Grammar, Schema, any_of, quote
from ds4.chat.output.scanner import Markers, Reading
from ds4.chat.tools import schemas
from ds4.chat.tools.base import CallFormat
from ds4.chat.tools.reading.markup import is_tag, pieces
from ds4.chat.tools.reading.site import CallSite
from ds4.chat.tools.reading.tags import SAYS_OTHER, SAYS_STRING, WORDS, TagReader


@dataclass(frozen=True, kw_only=True)
class TaggedCalls(CallFormat):
    """Of the tags around a key and a value, only `key_open` may have whitespace at its ends."""

    name_open: str = ""
    name_close: str = ""
    key_open: str
    key_close: str = ""
    """Empty for DSML, where the tag goes on to say whether the value is a string."""
    value_open: str = ""
    value_close: str
    gap: str = ""
    """Follows the name and each argument."""
    padding: str = ""
    """Stands on both sides of a value, and is no part of it."""

    @property
    def openers(self) -> tuple[str, ...]:
        # Qwen's models sometimes leave out the outer tag.
        return (*super().openers, *filter(None, [self.name_open]))

    @cached_property
    def opening(self) -> tuple[str, ...]:
        return (*super().opening, *pieces(self.name_open))

    @cached_property
    def key_tag(self) -> str:
        return self.key_open.strip()

    @cached_property
    def all_tags(self) -> tuple[str, ...]:
        inner = filter(is_tag, (self.key_close, self.value_open))
        outer = filter(is_tag, (*self.closing, *self.opening))
        return (self.value_close, self.key_tag, *inner, *outer)

    @cached_property
    def signs(self) -> Markers:
        """What a tag inside a value starts with, even if it has lost its first character."""
        starts = {tag[0] for tag in self.all_tags} | {self.value_close[1:]}
        return Markers(*(lead + start for lead in (*self.leads, "") for start in starts))

    @property
    def leads(self) -> tuple[str, ...]:
        """The whitespace before the next tag, if a value's closing tag is missing."""
        return (self.padding + self.gap, self.padding, self.gap)

    @cached_property
    def key_words(self) -> list[str]:
        """The words inside the tags around a key."""
        return [*WORDS.findall(f"{self.key_open} {self.key_close}"), "string", "true", "false"]

    def write_call(self, name: str, arguments: Mapping[str, object], id: str) -> str:
        return self._head(name) + self.write_arguments(arguments)

    def write_arguments(self, arguments: Mapping[str, object]) -> str:
        """Every value is written as a string."""
        before, after = self._before_value(string=True), self.padding + self.value_close + self.gap
        return "".join(
            f"{self.key_open}{key}{before}{value}{after}" for key, value in arguments.items()
        )

    def read_call(self, site: CallSite) -> Reading[bool]:
        return (yield from TagReader(self, site).read_call())

    def call_rule(self, grammar: Grammar, name: str, parameters: Schema) -> str:
        if set(parameters) <= {"type"}:
            key = r"/[a-zA-Z_][a-zA-Z0-9_.-]{0,63}/"
            arguments = f"({quote(self.key_open)} {key} {self._value_rule(grammar, {}, {})})*"
            return grammar.rule(f"{quote(self._head(name))} {arguments}")
        options = [
            " ".join(
                f"({quote(self.key_open + key)} {self._value_rule(grammar, schema, parameters)})"
                + ("" if required else "?")
                for key, schema, required in schemas.members(branch)
            )
            or '""'
            for branch in schemas.branches(parameters, parameters)
        ]
        return grammar.rule(f"{quote(self._head(name))} ({' | '.join(options)})")

    @property
    def _before_name(self) -> str:
        return super()._before_name + self.name_open

    def _head(self, name: str) -> str:
        return self.name_open + name + self.name_close + self.gap

    def _before_value(self, *, string: bool) -> str:
        close = self.key_close or (SAYS_STRING if string else SAYS_OTHER)
        return close + (self.gap + self.value_open if self.value_open else "") + self.padding

    def _value_rule(self, grammar: Grammar, schema: object, root: Schema) -> str:
        """From the end of a key to the end of its argument."""
        end = self.padding + self.value_close
        string, other = (quote(self._before_value(string=flag)) for flag in (True, False))
        options = []
        for branch in schemas.branches(schema, root):
            values = schemas.listed_values(branch)
            if values is not None:
                texts = [value for value in values if isinstance(value, str)]
                rest = [value for value in values if not isinstance(value, str)]
                options += [f"{string} {quote(text + end)}" for text in texts]
                options += [f"{other} {grammar.json({'enum': rest})} {quote(end)}"] if rest else []
                continue
            if branch.get("type", "string") == "string":
                options.append(f"{string} {schemas.raw_string_rule(grammar, branch, end)}")
            if branch.get("type", "" if self.key_close else "any") not in ("", "string"):
                options.append(f"{other} {grammar.json(schemas.rooted(branch, root))} {quote(end)}")
        return grammar.rule(f"({any_of(options)}) {quote(self.gap)}")
