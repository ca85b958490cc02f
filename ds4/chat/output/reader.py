"""Splits a reply's text into reasoning, answer and tool calls."""

import re
from difflib import SequenceMatcher
from functools import lru_cache

from ds4.chat.grammar.constraint import Constraint
from ds4.chat.output.builder import MessageBuilder
from ds4.chat.output.calls import CallReader
from ds4.chat.output.quoting import Prose
from ds4.chat.output.scanner import Markers, Reading, Scanner
from ds4.chat.output.thinking import Style
from ds4.chat.prompt.plan import Controls, ReplyPlan
from ds4.chat.tools.reading.markup import is_tag, pieces

_LAST_TAG = re.compile(r"<[^\s<>]{0,40}>?\s{0,8}\Z")


class Reader:
    """Reads a reply whose reasoning, if any, stands between two markers."""

    def __init__(
        self, plan: ReplyPlan, scanner: Scanner, builder: MessageBuilder, constraint: Constraint
    ) -> None:
        self._plan, self._controls = plan, plan.controls or Controls()
        self._scanner, self._builder, self._constraint = scanner, builder, constraint
        turn_ends = tuple(self._controls.new_turn)
        self._calls = plan.calls and CallReader(plan.calls, builder, constraint, turn_ends)
        self._last_tag = ""
        self.thinking = False
        """The text being read is reasoning."""
        self.undecided = False
        """A closing marker was read, and it is not yet known whether it is only quoted."""
        self.closing_is_forced = False
        """Set by the parser: the next closing marker ends the thought, even inside code."""
        self.unfinished = False
        """A thought or the head of a call was begun and not ended."""
        self.new_turn = False
        """The model went on to another turn, and nothing from there on was read."""
        self.thought_offset: int | None = None
        self.calls_offset: int | None = None
        """Where the calls begin, if they follow the thought and the text."""

    def read(self, *, skip_space: bool) -> Reading[None]:
        plan, scanner = self._plan, self._scanner
        if plan.style and plan.start == "thinking":
            yield from self._thought(plan.style, plan.written)
        else:
            self._constraint.begin_reply()
            if skip_space:
                yield from scanner.accept(" ")
            if plan.start == "fresh" and (yield from scanner.accept(self._controls.header)):
                yield from scanner.spaces()
            if plan.style and plan.start == "fresh":
                start = scanner.offset
                if (yield from scanner.accept_spaced(*_thought_openers(plan.style))):
                    self.thought_offset = scanner.offset - len(scanner.text(start).lstrip())
                    yield from self._thought(plan.style)
        if not self.thinking:
            yield from self._answer()

    def _thought(self, style: Style, before: str = "") -> Reading[None]:
        """Reads a thought and its closing marker. `before` is its part in the prompt."""
        scanner = self._scanner
        self._open_thought()
        if not before:
            yield from scanner.accept_spaced(style.open)  # Models repeat the prompt's marker.
            yield from scanner.spaces()
        # Calls are looked for in a second pass, so that they cannot run past the thought's end.
        thought = Scanner()
        calls = self._calls.read_thought(thought, before) if self._calls else None
        called = False

        def pass_on(text: str) -> None:
            nonlocal called
            thought.feed(text)
            if calls is None:
                self._builder.add_reasoning(text)
                return
            try:
                next(calls)
            except StopIteration as stop:
                called = stop.value

        ends = {style.close, style.answer_header.strip()}
        closed = yield from self._reasoning(Prose(scanner, pass_on, before), ends, {style.open})
        thought.close(cut=closed is not None or scanner.cut)
        pass_on("")
        if closed:
            self._close_thought()
            yield from scanner.spaces()
        elif called:
            self.unfinished = False

    def _reasoning(self, prose: Prose, ends: set[str], strays: set[str]) -> Reading[str | None]:
        """Reads up to the marker that ends a thought, and returns it. None if the turn ends."""
        markers, rules = markers_with(self._controls, frozenset(ends | strays)), self._plan.rules
        # Under a grammar, the very next token depends on whether the thought has ended.
        may_wait = rules is None or not (rules.answer or rules.calls)
        while marker := (yield from prose.next_marker(markers)):
            self.undecided = True
            quoted = not self.closing_is_forced and (
                yield from prose.quotes_thought_end(marker, may_wait=may_wait)
            )
            self.undecided = False
            if quoted or (marker not in ends and (yield from self._is_mentioned(prose))):
                prose.write(marker)
            elif marker in ends:
                return marker
            elif marker in self._controls.new_turn:
                self.new_turn = True
                break
        return None

    def _open_thought(self) -> None:
        self.thinking = self.unfinished = True
        self._constraint.begin_thought()

    def _close_thought(self) -> None:
        self.thinking = self.unfinished = self.closing_is_forced = False
        self._constraint.begin_answer()

    def _answer(self) -> Reading[None]:
        plan, scanner = self._plan, self._scanner
        if not (plan.continues and plan.start == "answering"):
            yield from self._answer_start()
        if plan.json_answer:  # Any markup in it is part of a string.
            yield from scanner.until(Markers(), self._builder.add_text)
            return

        style, calls = plan.style, plan.calls
        openers = [each for each in calls.openers if calls.inline or is_tag(each)] if calls else []
        closers = set(filter(is_tag, calls.closing)) if calls and calls.inline else set()
        markers = markers_with(
            self._controls, frozenset((*openers, *closers, *_style_markers(style)))
        )
        before = plan.written if plan.start == "answering" else ""
        prose, shown = Prose(scanner, self._add_text, before), set[str]()
        # `shown` holds the closing markers whose opener was shown as text, so that they are too.
        while not self.thinking and (marker := (yield from prose.next_marker(markers))):
            if (yield from prose.quotes(marker, opens_call=marker in openers)):
                prose.write(marker)
            elif marker in openers:
                if not (yield from self._read_calls(marker, prose)):
                    shown |= closers
            elif style and marker == style.open:
                if prose.follows_word():
                    shown.add(style.close)
                    prose.write(marker)
                else:
                    yield from self._thought(style)
            elif marker in shown or (yield from self._is_mentioned(prose)):
                prose.write(marker)
                shown -= {marker} - closers
            elif marker in self._controls.new_turn:
                self.new_turn = True
                break
        self._builder.add_text(self._last_tag)

    def _answer_start(self) -> Reading[None]:
        """Reads the markers before an answer, and calls that can only stand there."""
        plan, scanner = self._plan, self._scanner
        strays = _style_markers(plan.style)[1:]
        while (yield from scanner.accept_spaced(*strays)):
            yield from scanner.spaces()
        if plan.json_answer:
            yield from scanner.spaces()
        if not (plan.calls and self._calls):
            return
        prose = Prose(scanner, self._builder.add_text)
        if plan.json_answer or not plan.calls.inline:
            while opener := (yield from scanner.accept_spaced(*plan.calls.openers)):
                if not (yield from self._read_calls(opener, prose)):
                    return
        if not plan.json_answer:
            yield from self._whole_reply_calls()

    def _whole_reply_calls(self) -> Reading[None]:
        scanner, start = self._scanner, self._scanner.offset
        if not self._calls or self._builder.call_count:
            return
        if (yield from self._calls.read_whole_reply(scanner)):
            self.calls_offset = scanner.offset - len(scanner.text(start).lstrip())

    def _read_calls(self, opener: str, prose: Prose) -> Reading[bool]:
        """Reads the calls after an opener. If none is there, the opener is shown as text."""
        scanner, format, first = self._scanner, self._plan.calls, not self._builder.call_count
        assert self._calls
        assert format
        start = scanner.offset
        tag, self._last_tag = self._last_tag, ""
        if SequenceMatcher(None, tag.strip(), format.openers[0]).ratio() < 0.5:
            self._builder.add_text(tag)
            tag = ""
        if (yield from self._calls.read_opened(scanner, opener)):
            if first:
                self.calls_offset = start - len(tag + opener)
            yield from scanner.spaces()
            return True
        if scanner.ran_out and format.inline:
            scanner.seek(scanner.length)
            self.unfinished = True
            return False
        scanner.seek(start if scanner.may_reread else max(start, scanner.offset))
        if opener == "{" or scanner.offset > start or not (yield from scanner.accept_end()):
            self._builder.add_text(tag)
            prose.write(opener + scanner.text(start))
        return False

    def _add_text(self, text: str) -> None:
        """Holds a last tag back, as it may be a misspelling of the outer tag around a call."""
        if self._plan.calls and self._plan.calls.inline and len(self._plan.calls.openers) > 1:
            text = self._last_tag + text
            found = _LAST_TAG.search(text)
            text, self._last_tag = (text[: found.start()], found[0]) if found else (text, "")
        self._builder.add_text(text)

    def _is_mentioned(self, prose: Prose) -> Reading[bool]:
        """Whether the marker just read is a word of a sentence, as in "The <|im_start|> token"."""
        if not prose.follows_word():
            return False
        following = yield from self._scanner.peek()
        return following != "" and following in " ,.;:!?)\"'”*"


def _thought_openers(style: Style) -> tuple[str, ...]:
    """Gemma 4 opens a thought with a token and a word, and sometimes writes only one of them."""
    token, *words = pieces(style.open)
    one_word = len(words) == 1 and is_tag(token) and words[0].isalpha()
    return (style.open, token, words[0] + "\n") if one_word else (style.open,)


def _style_markers(style: Style | None) -> tuple[str, ...]:
    """The opening marker, and then those that can stand before or after an answer."""
    if style is None:
        return ()
    return (style.open, style.close, style.answer_header.strip(), style.answer_footer.strip())


@lru_cache(maxsize=64)
def markers_with(controls: Controls, more: frozenset[str] = frozenset()) -> Markers:
    """Cached, because some models have thousands of control tokens."""
    return Markers(*controls.new_turn, *controls.others, *more)
