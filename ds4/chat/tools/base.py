"""What every tool-call format provides, and how the markup around calls is read."""

import re
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from ds4.chat.grammar.lark import Grammar, Schema, quote
from ds4.chat.output.scanner import Reading, Sink
from ds4.chat.tools.reading.markup import is_tag, pieces
from ds4.chat.tools.reading.notation import Notation
from ds4.chat.tools.reading.site import CallSite

_BRACKETS = ("}", "]", ")")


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
    short_ids: bool = False
    """The template takes only ids of nine letters or digits."""

    @property
    def openers(self) -> tuple[str, ...]:
        """The markers that start a call. All but the first are for a model that leaves it out."""
        outer = (self.section_open or self.open).strip()
        inner = [self.open.strip()] if self.section_open and is_tag(self.open.strip()) else []
        return (outer.removesuffix("[").rstrip() or outer, *inner)

    @cached_property
    def opening(self) -> tuple[str, ...]:
        """The pieces of markup before a call's name, in order."""
        return pieces(self.section_open, self.open)

    @cached_property
    def closing(self) -> tuple[str, ...]:
        """The pieces of markup after a call's arguments, in order."""
        return pieces(self.close, self.section_close)

    @cached_property
    def notation(self) -> Notation:
        markers = (*self.closing, *filter(is_tag, self.opening))
        return Notation(
            ends=tuple(marker for marker in markers if marker not in _BRACKETS),
            outer_brackets=sum(marker in _BRACKETS for marker in self.closing),
        )

    @property
    def markers(self) -> tuple[str, ...]:
        """Text that holds all of the format's markup."""
        return (*self.openers, self.example("", "", "", ""))

    def example(self, name: str, key: str, value: str, id: str) -> str:
        """A turn's calls as the template writes them: one, with one string argument."""
        call = self.open + self.write_call(name, {key: value}, id) + self.close
        return self.section_open + call + self.section_close

    @cached_property
    def escapes_strings(self) -> bool:
        """Whether a string argument is written with JSON's escapes."""
        return "a\nb" not in self.write_call("", {"": "a\nb"}, "")

    def between_strings(self, key: str) -> str:
        """What stands between a string argument and the value of the next, named `key`."""
        return self.write_arguments({"": "VALUE", key: "VALUE"}).split("VALUE")[1]

    def write_arguments(self, arguments: Mapping[str, object]) -> str:
        return self.notation.write(arguments)

    def signature(self, name: str, key: str, value: str, id: str) -> str:
        """Text by which a template that writes this format is known."""
        return self.example(name, key, value, id)

    def history_id(self, id: str, name: str, ordinal: int) -> str:
        """The id of a conversation's call, as the template wants it."""
        return short_id(id) if self.short_ids else id

    def calls_start(self, text: str, start: int, end: int) -> int:
        """Where the calls that reach `end` begin in a prompt, or -1."""
        return text.rfind(self.openers[0], start, end)

    def announce(self, opener: str, site: CallSite, begin: Sink) -> Reading[None]:
        """Once it is sure that calls begin, passes `begin` their start as the grammar spells it.

        The opener has just been read, and the position is left unchanged.
        """
        begin("".join(self._before_name.partition(opener)[:2]))
        yield from ()

    def read(self, site: CallSite) -> Reading[None]:
        """Reads a run of calls, from the start of its opener. The caller rewinds if none is there.

        Any piece of the markup around a call may be missing, doubled or misspelt.
        """
        scanner = site.scanner
        while (yield from site.accept_markup(self.opening)):
            pass
        end, more, before = scanner.offset, True, site.builder.call_count
        while more and (yield from self.read_call(site)):
            end, more = yield from self._read_between_calls(site)
        if not scanner.ran_out and (scanner.may_reread or site.builder.call_count > before):
            scanner.seek(end)

    def calls_rule(self, grammar: Grammar, calls: Sequence[str], *, single: bool) -> str:
        # The greedy lexer would not end a bare separator that also starts the section's end.
        call = grammar.rule(f"({' | '.join(calls)}) {quote(self.close)}")
        more = "" if single else f"({quote(self.separator + self.open)} {call})*"
        start = f"{quote(self.section_open)} {quote(self.open)}"
        return grammar.rule(f"{start} {call} {more} {quote(self.section_close)}")

    @abstractmethod
    def write_call(self, name: str, arguments: Mapping[str, object], id: str) -> str:
        """The text between `open` and `close`."""

    @abstractmethod
    def read_call(self, site: CallSite) -> Reading[bool]:
        """Reads the text between `open` and `close`. False if it is no call."""

    @abstractmethod
    def call_rule(self, grammar: Grammar, name: str, parameters: Schema) -> str:
        """The grammar of the text between `open` and `close`."""

    @property
    def _before_name(self) -> str:
        return self.section_open + self.open

    def _read_between_calls(self, site: CallSite) -> Reading[tuple[int, bool]]:
        """Returns where the last call's markup ends, and whether another call may follow."""
        scanner = site.scanner
        end, closed, opened = scanner.offset, False, False
        strays = (*_BRACKETS, *{"`"}.intersection(self.close))
        separators = (",", ";", *pieces(self.separator))
        while not (yield from scanner.accept_end(*self.closing, *self.opening)):
            # Past the last closing piece, a bracket or a fence is the answer's own.
            closing = filter(is_tag, self.closing) if closed else (*self.closing, *strays)
            opening = (*self.opening, *(() if closed else separators))
            piece = yield from site.accept_markup((*closing, *opening))
            if piece is None:
                site.offered_only |= not opened
                return end, opened or not closed
            if piece in opening:
                opened = True
            else:
                end, opened, closed = scanner.offset, False, closed or piece in self.closing[-1:]
        return scanner.offset, False


def short_id(id: str) -> str:
    return re.sub("[^a-zA-Z0-9]", "", id)[-9:].rjust(9, "0")
