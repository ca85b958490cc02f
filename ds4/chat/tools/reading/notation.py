"""The small differences between the ways in which formats write values, and their keys."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import regex

_WORD = r"[\w.$@-]{1,128}"
_JSON_STRING = r'"(?:[^"\\\x00-\x1f]|\\["\\/bfnrt]|\\u[0-9a-fA-F]{4}){0,2048}"'
JSON_KEY = regex.compile(rf"({_JSON_STRING})\s{{0,64}}:")
SPACED_KEY = regex.compile(r"""["']?([^\s"'{}[\](),:<=][^"'{}[\](),:<=\n]{0,127})["']?:""")


@dataclass(frozen=True, kw_only=True)
class Notation:
    """The default is JSON. Reading also accepts what the others write, as models mix them."""

    raw_quote: str = ""
    """Stands around a string that has no escapes."""
    python: bool = False
    ends: tuple[str, ...] = ()
    """The markers that can follow a call's arguments."""
    outer_brackets: int = 0
    """How many closing brackets stand between the arguments and those markers."""
    outer_keys: frozenset[str] = frozenset()
    """The other keys of the object that holds the arguments, if one does."""

    @property
    def is_json(self) -> bool:
        return not self.raw_quote and not self.python

    @cached_property
    def quotes(self) -> tuple[str, ...]:
        return tuple(filter(None, (self.raw_quote, '"""', "'''", '"', "'")))

    @cached_property
    def key(self) -> regex.Pattern[str]:
        """A key and its separator. No well-formed value starts like this."""
        quotes = dict.fromkeys(map(regex.escape, ('"', "'", self.raw_quote, "")))
        options = "|".join(f"{quote}({_WORD}){quote}" for quote in quotes)
        return regex.compile(rf"(?|{options})\s{{0,16}}[:=]")

    @cached_property
    def loose_key(self) -> regex.Pattern[str]:
        """The same, with a quote missing or doubled."""
        return regex.compile(rf"{self._any_quotes}({_WORD}){self._any_quotes}\s{{0,16}}[:=]")

    @cached_property
    def lone_key(self) -> regex.Pattern[str]:
        """A key whose separator is missing or wrong."""
        return regex.compile(rf"""(?|"({_WORD})"|'({_WORD})'|({_WORD}))[ ;,]{{0,4}}""")

    @property
    def _any_quotes(self) -> str:
        quotes = filter(None, (self.raw_quote, '"', "'"))
        return f"(?:{'|'.join(map(regex.escape, quotes))}){{0,2}}"

    def write(self, value: object) -> str:
        """A JSON value as a model that uses this notation writes it."""
        if isinstance(value, str) and self.raw_quote:
            return self.raw_quote + value + self.raw_quote
        if isinstance(value, Mapping) and self.raw_quote:
            return "{" + ",".join(f"{key}:{self.write(item)}" for key, item in value.items()) + "}"
        if isinstance(value, list) and self.raw_quote:
            return f"[{','.join(map(self.write, value))}]"
        if self.python and (value is None or isinstance(value, bool)):
            return repr(value)
        return json.dumps(value, ensure_ascii=False)


def escape(text: str) -> str:
    """Text as it stands inside a JSON string."""
    return json.dumps(text, ensure_ascii=False)[1:-1]
