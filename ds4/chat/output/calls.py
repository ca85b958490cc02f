"""Decides which of the calls in a reply are meant, and has their format read them."""

from collections.abc import Sequence
from functools import cache

import regex

from ds4.chat.conversation import ToolCall
from ds4.chat.grammar.constraint import Constraint
from ds4.chat.output.builder import MessageBuilder
from ds4.chat.output.quoting import Prose
from ds4.chat.output.scanner import Markers, Reading, Scanner
from ds4.chat.tools.base import CallFormat
from ds4.chat.tools.known import QWEN_XML
from ds4.chat.tools.objects import ObjectCalls
from ds4.chat.tools.python import PythonCalls
from ds4.chat.tools.reading.site import CallSite

_FENCE = "```"
_WRAPPER = regex.compile(r"(?:`{3,8}|~{3,8})[\w-]{0,24}|</?[\w:|▁｜-]{4,40}>")
_CLOSING_WRAPPER = regex.compile(r"`{3,8}|~{3,8}|</[\w:|▁｜-]{4,40}>|<[\w:|▁｜-]{4,40}>")


class CallReader:
    """`turn_ends` are the markers with which a model goes on to a turn of its own invention."""

    def __init__(
        self,
        format: CallFormat,
        builder: MessageBuilder,
        constraint: Constraint,
        turn_ends: Sequence[str],
    ) -> None:
        self._format, self._builder, self._constraint = format, builder, constraint
        self._turn_ends = turn_ends

    def read_opened(self, scanner: Scanner, opener: str) -> Reading[bool]:
        """Streams the calls after an opener that was just read. False if there are none."""
        format, builder = self._format, self._builder
        start, before = scanner.offset, builder.call_count
        scanner.resume(start)
        site = CallSite(scanner, builder, turn_ends=self._turn_ends)
        yield from format.announce(opener, site, self._constraint.begin_call)
        scanner.seek(start - len(opener))
        yield from format.read(site)
        if builder.call_count > before or builder.over:
            return True
        if scanner.ran_out or not scanner.may_reread or opener == "{":
            return False
        # The marker shows that a call is meant, so it may be in another spelling.
        scanner.seek(start)
        yield from scanner.spaces()
        calls = yield from self._try(
            scanner, _spellings(format.close + format.section_close), offered_only=True
        )
        while calls and (yield from scanner.accept_spaced(*format.closing)):
            pass
        return self._commit(calls, scanner.text(start - len(opener)))

    def read_whole_reply(self, scanner: Scanner) -> Reading[bool]:
        """Reads an answer that is nothing but calls of offered tools, bare or in a wrapper.

        False, with the text left unread, for any other answer.
        """
        start = scanner.offset
        yield from scanner.spaces()
        calls: tuple[ToolCall, ...] = ()
        if not (yield from scanner.look(scanner.accept(*self._format.openers))):
            wrapper = yield from scanner.match(_WRAPPER)
            yield from scanner.spaces()
            is_own = yield from scanner.look(scanner.accept(*self._format.openers))
            first = yield from scanner.peek()
            json, python, xml = _spellings(_FENCE)
            formats = {"{": [json], "[": [json, python], "<": [xml]}.get(first, [])
            if not wrapper or wrapper[0] not in ("<code>", "<samp>"):
                own = [self._format] if is_own and self._format.inline else []
                calls = yield from self._try(scanner, own + formats, offered_only=True)
        if calls:
            yield from scanner.spaces()
            yield from scanner.match(_CLOSING_WRAPPER)
            # Inside a fence that is still open, a marker that ends the turn is only quoted.
            text = scanner.text(start).strip()
            turn_ends = () if text[0] in "`~" and text[-1] != text[0] else self._turn_ends
            ended = (yield from scanner.look(scanner.accept_spaced(*turn_ends))) or (
                (yield from scanner.accept_end()) and not scanner.cut
            )
            if ended and self._commit(calls, text):
                return True
        scanner.seek(start)
        return False

    def read_thought(self, scanner: Scanner, before: str) -> Reading[bool]:
        """Passes a thought on as reasoning, apart from calls with which it ends the turn.

        The scanner holds only the thought, and is cut unless the turn ends with the thought open.
        """
        prose = Prose(scanner, self._builder.add_reasoning, before)
        openers = Markers(*self._format.openers) if self._format.inline else Markers()
        while opener := (yield from prose.next_marker(openers)):
            start, end = scanner.offset - len(opener), scanner.offset
            if not (yield from prose.quotes(opener)):
                scanner.seek(start)
                calls = yield from self._try(scanner, [self._format], offered_only=False)
                end = max(end, scanner.offset)
                ends_turn = calls and (yield from scanner.accept_end()) and not scanner.cut
                if ends_turn and self._commit(calls, scanner.text(start, end)):
                    return True
                scanner.seek(end)
            prose.write(scanner.text(start))
        return False

    def _try(
        self, scanner: Scanner, formats: Sequence[CallFormat], *, offered_only: bool
    ) -> Reading[tuple[ToolCall, ...]]:
        """Reads calls in the first format that fits, without sending them to the client."""
        start = scanner.offset
        for format in formats:
            trial = MessageBuilder((), list(self._builder.tools.values()), single=False)
            yield from format.read(CallSite(scanner, trial, offered_only, self._turn_ends))
            if trial.call_count and not trial.call_open and not trial.has_text:
                return trial.message().tool_calls
            if not scanner.may_reread:
                break
            scanner.seek(start)
        return ()

    def _commit(self, calls: tuple[ToolCall, ...], text: str) -> bool:
        """No grammar guided these calls, so a strict tool's call must turn out to fit its own."""
        called = [self._builder.tools.get(call.name) for call in calls]
        strict = any(tool and (tool.strict or tool.grammar) for tool in called)
        if strict and not self._constraint.accepts_calls(text.strip()):
            return False
        for call in calls:
            self._builder.add_call(call.name, call.arguments)
        return bool(calls)


@cache
def _spellings(close: str) -> tuple[CallFormat, ...]:
    """What models fall back on, whatever their own format is. `close` may follow the calls."""
    return (
        ObjectCalls(section_open="[", section_close="]" + close, open="", separator=", "),
        PythonCalls(section_open="[", section_close="]" + close, open="", separator=", "),
        QWEN_XML,
    )
