"""Splits a reply's text into reasoning, answer and tool calls."""

from ds4.chat.grammar.constraint import Constraint
from ds4.chat.output.reply import Reply
from ds4.chat.output.scanner import Markers, Reading, Scanner, Sink
from ds4.chat.output.thinking import Style
from ds4.chat.prompt.plan import ReplyPlan
from ds4.chat.tools.base import CallSite


class Reader:
    """Reads a reply whose reasoning, if any, comes first and stands between two markers."""

    def __init__(
        self, plan: ReplyPlan, scanner: Scanner, reply: Reply, constraint: Constraint
    ) -> None:
        self._plan, self._scanner, self._reply, self._constraint = plan, scanner, reply, constraint
        self.thinking = False
        """The text being read is reasoning."""
        self.unfinished = False
        """A thought or the head of a call was begun and not ended."""
        self.thought_offset: int | None = None
        self.calls_offset: int | None = None
        """Where the calls begin, if they follow the thought and the text."""

    def read(self, *, skip_space: bool) -> Reading[None]:
        plan, scanner = self._plan, self._scanner
        if plan.style and plan.start == "thinking":
            yield from self._thought(plan.style)
        else:
            self._constraint.begin_reply()
            if skip_space:
                yield from scanner.accept(" ")
            if plan.style and plan.start == "fresh":
                # Some models close a thought that their prompt did not open.
                marker = yield from scanner.accept_spaced(plan.style.open, plan.style.close)
                if marker == plan.style.open:
                    self.thought_offset = scanner.offset - len(plan.style.open)
                    yield from self._thought(plan.style)
                elif marker:
                    yield from scanner.spaces()
        yield from self._answer()

    def _thought(self, style: Style) -> Reading[None]:
        scanner, calls = self._scanner, self._plan.calls
        self._open_thought()
        if not self._plan.continues:
            yield from scanner.accept_spaced(style.open)  # Models repeat the prompt's marker.
            yield from scanner.spaces()
        markers = Markers(style.close, *(calls.openers if calls and calls.inline else ()))
        while (marker := (yield from scanner.until(markers, self._reply.reason))) is not None:
            if marker == style.close:
                self._close_thought()
                yield from scanner.spaces()
                return
            self.thinking = False
            if (yield from self._calls(marker, self._reply.reason)):
                self.unfinished, self.calls_offset = False, None
            self.thinking = True

    def _open_thought(self) -> None:
        self.thinking = self.unfinished = True
        self._constraint.begin_thought()

    def _close_thought(self) -> None:
        self.thinking = self.unfinished = False
        self._constraint.begin_answer()

    def _answer(self) -> Reading[None]:
        scanner, calls = self._scanner, self._plan.calls
        if self._plan.json_answer and not self._plan.continues:
            yield from scanner.spaces()
        # In a JSON answer, a call's markup can only be part of a string.
        anywhere = calls is not None and calls.inline and not self._plan.json_answer
        markers = Markers(*calls.openers) if calls and anywhere else Markers()
        may_lead = self._plan.start != "answering"
        while calls and may_lead and (opener := (yield from scanner.accept_spaced(*calls.openers))):
            may_lead = yield from self._calls(opener, self._reply.say)
        while (opener := (yield from scanner.until(markers, self._reply.say))) is not None:
            yield from self._calls(opener, self._reply.say)

    def _calls(self, opener: str, otherwise: Sink) -> Reading[bool]:
        """Reads the calls after an opener. If none is there, the opener was only quoted."""
        scanner, reply, calls = self._scanner, self._reply, self._plan.calls
        assert calls is not None
        start, before = scanner.offset, reply.call_count
        yield from calls.read(opener, CallSite(scanner, reply, self._constraint.begin_call))
        if reply.call_count > before or reply.over:
            if not before:
                self.calls_offset = start - len(opener)
            yield from scanner.spaces()
            return True
        if scanner.cut and calls.inline and not scanner.unread.strip():
            scanner.take(len(scanner.unread))
            self.unfinished = True
        else:
            scanner.rewind(start)
            otherwise(opener)
        return False
