"""What every tool-call format provides."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ds4.chat.grammar.lark import Grammar, Schema, quote
from ds4.chat.output.reply import Reply
from ds4.chat.output.scanner import Reading, Scanner

_NAME = re.compile(r"[\w.:/-]+")


@dataclass(frozen=True)
class CallSite:
    """Where a call is being read."""

    scanner: Scanner
    reply: Reply
    begin: Callable[[str], None]
    """Says that a call has begun with this text, so that its grammar applies from here."""

    def is_name(self, text: str) -> bool:
        """An unknown tool is still called: the client's error lets the model correct itself."""
        return text in self.reply.tools or _NAME.fullmatch(text) is not None


@dataclass(frozen=True, kw_only=True)
class CallFormat(ABC):
    """Markers are given with the whitespace that templates write. Reading allows any."""

    open: str
    close: str = ""
    separator: str = ""
    section_open: str = ""
    """Stands before a turn's first call."""
    section_close: str = ""
    inline: bool = True
    """A call can begin anywhere, and not only where the answer would."""

    @property
    def openers(self) -> tuple[str, ...]:
        return ((self.section_open or self.open).strip(),)

    @property
    def markers(self) -> tuple[str, ...]:
        """Text that holds all of the format's markup."""
        return (*self.openers, self.example("", "", "", ""))

    def example(self, name: str, key: str, value: str, id: str) -> str:
        """A turn's calls as the template writes them: one, with one string argument."""
        call = self.open + self.write_call(name, key, value, id) + self.close
        return self.section_open + call + self.section_close

    def signature(self, name: str, key: str, value: str, id: str) -> str:
        """Text by which a template that writes this format is known."""
        return self.example(name, key, value, id)

    def history_id(self, id: str, name: str, ordinal: int) -> str:
        """The id of a conversation's call, as the template wants it."""
        return id

    def calls_start(self, text: str, start: int, end: int) -> int:
        """Where the calls that reach `end` begin in a prompt, or -1."""
        return text.rfind(self.openers[0], start, end)

    def read(self, opener: str, site: CallSite) -> Reading[None]:
        """Reads what follows an opener. If it starts no call, the caller rewinds."""
        site.begin(opener)
        scanner = site.scanner
        if not self.section_open:
            yield from self._read_closed_call(site)
            return
        while (yield from scanner.accept_spaced(self.open.strip())):
            if not (yield from self._read_closed_call(site)):
                return
        yield from self._skip(scanner, self.section_close, self.open)

    def calls_rule(self, grammar: Grammar, calls: Sequence[str], *, single: bool) -> str:
        call = grammar.rule(f"{quote(self.open)} ({' | '.join(calls)}) {quote(self.close)}")
        more = "" if single else f"({quote(self.separator)} {call})*"
        return grammar.rule(f"{quote(self.section_open)} {call} {more} {quote(self.section_close)}")

    @abstractmethod
    def write_call(self, name: str, key: str, value: str, id: str) -> str:
        """The text between `open` and `close`."""

    @abstractmethod
    def read_call(self, site: CallSite) -> Reading[bool]:
        """Reads the text between `open` and `close`. False if it is no call."""

    @abstractmethod
    def call_rule(self, grammar: Grammar, name: str, parameters: Schema) -> str:
        """The grammar of the text between `open` and `close`."""

    def _read_closed_call(self, site: CallSite) -> Reading[bool]:
        if not (yield from self.read_call(site)):
            return False
        for marker in self.close.split():
            yield from self._skip(site.scanner, marker)
        return True

    @staticmethod
    def _skip(scanner: Scanner, marker: str, *others: str) -> Reading[None]:
        """Reads a closing marker if it is there, or what a limit left of it or of the others."""
        markers = [each.strip() for each in (marker, *others)]
        if not (yield from scanner.accept_spaced(markers[0])) and scanner.ends_within(*markers):
            scanner.take(len(scanner.unread))
