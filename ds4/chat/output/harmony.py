"""Reads the replies of gpt-oss: a run of messages, each with a header that names its channel."""

import re
from difflib import SequenceMatcher

import regex

from ds4.chat.output.quoting import Prose
from ds4.chat.output.reader import Reader, markers_with
from ds4.chat.output.scanner import Markers, Reading
from ds4.chat.tools.reading.markup import accept_similar_spaced
from ds4.chat.tools.reading.site import CallSite

_START, _CHANNEL, _MESSAGE, _END = "<|start|>", "<|channel|>", "<|message|>", "<|end|>"
_ROLE = regex.compile(r"[\w.]{1,32}")
_HEADER_STARTS = (_CHANNEL, "<|constrain|>", _MESSAGE, "to=")
_HEADER_MARKS = Markers(_MESSAGE, "to=functions.", "{")
_RECIPIENT = re.compile(r"to=+(?:functions\.)?([^\s<{]+)")
_AFTER_NAME = re.compile("(?:commentary|analysis|json)+$")
_BOUNDARIES = frozenset((_END, _START, _CHANNEL))
"""Each ends a message. The last two do so for a model that left out the first."""
_STRAYS = frozenset((_MESSAGE, "<|constrain|>"))


class HarmonyReader(Reader):
    def read(self, *, skip_space: bool) -> Reading[None]:
        plan, scanner = self._plan, self._scanner
        if plan.start == "thinking":
            yield from self._analysis(plan.written)
        else:
            self._constraint.begin_reply()
        if plan.start == "answering":
            yield from self._text(plan.written, final=True)
        while not (self.new_turn or self._builder.over or (yield from scanner.accept_end())):
            yield from self._message()

    def _message(self) -> Reading[None]:
        scanner = self._scanner
        while marker := (yield from scanner.accept_spaced(_START, _END)):
            role = (yield from scanner.match(_ROLE)) if marker == _START else None
            if role and SequenceMatcher(None, role[0], "assistant").ratio() < 0.6:
                self.new_turn = True
                return
        start = scanner.offset
        header = yield from self._header()
        if header is None:
            yield from scanner.accept_spaced(_CHANNEL)
            yield from self._text(final=True)
        elif (recipient := _RECIPIENT.search(header)) and self._plan.calls:
            yield from self._call(recipient[1], start)
        elif "analysis" in header:
            self.thought_offset = start if self.thought_offset is None else self.thought_offset
            yield from self._analysis()
        else:
            yield from self._text(final="commentary" not in header)

    def _header(self) -> Reading[str | None]:
        """None, with the text left unread, if the model wrote no header."""
        scanner, header = self._scanner, ""
        start = scanner.offset
        found = yield from scanner.look(scanner.accept_spaced(*_HEADER_STARTS))
        while found and not header.endswith((_MESSAGE, "{")):
            text, found = yield from scanner.head(_HEADER_MARKS)
            header += text + (found or "")
            if found == "to=functions." and self._plan.calls:
                channel = "<|channel|>commentary" if _CHANNEL in header else ""
                self._constraint.begin_call(f"{channel} to=functions.")
        if found == "{":  # The header lacks its last marker.
            scanner.seek(scanner.offset - 1)
        if found:
            return header
        scanner.seek(scanner.length if scanner.ran_out else start)
        return None

    def _analysis(self, before: str = "") -> Reading[None]:
        self._open_thought()
        if not before:
            yield from self._scanner.spaces()
        prose = Prose(self._scanner, self._builder.add_reasoning, before)
        if marker := (yield from self._reasoning(prose, set(_BOUNDARIES), set(_STRAYS))):
            self._builder.add_reasoning("\n\n")  # This is shown only if more reasoning follows.
            self._unread(marker)
            self._close_thought()

    def _text(self, before: str = "", *, final: bool) -> Reading[None]:
        if self._plan.json_answer and final:
            yield from self._answer()
            return
        if final and not (before or self._builder.has_text):
            yield from self._whole_reply_calls()
        prose = Prose(self._scanner, self._builder.add_text, before)
        markers = markers_with(self._controls, _BOUNDARIES | _STRAYS)
        while marker := (yield from prose.next_marker(markers)):
            quoted = yield from prose.quotes(marker, opens_call=marker == _CHANNEL)
            if quoted or (yield from self._is_mentioned(prose)):
                prose.write(marker)
            elif marker in _BOUNDARIES or marker in self._controls.new_turn:
                self.new_turn = (final and marker == _END) or marker not in _BOUNDARIES
                self._unread(marker)
                return

    def _call(self, recipient: str, start: int) -> Reading[None]:
        scanner, builder, format = self._scanner, self._builder, self._plan.calls
        assert format
        site, first, body = CallSite(scanner, builder), not builder.call_count, scanner.offset
        name = site.tool_name(recipient)
        if name not in builder.tools and _AFTER_NAME.sub("", name or "") in builder.tools:
            name = _AFTER_NAME.sub("", name or "")
        yield from scanner.accept(_MESSAGE)
        if name and (yield from site.read_arguments(name, format.notation)):
            self.calls_offset = start if first else None
            while (yield from accept_similar_spaced(scanner, ("}", "]", "<|call|>"))):
                pass
        elif scanner.ran_out:
            scanner.seek(scanner.length)
            self.unfinished = True
        else:
            scanner.seek(body if scanner.may_reread else scanner.offset)
            builder.add_text(f"to={recipient} {scanner.text(body)}")
            yield from self._text(final=False)

    def _unread(self, marker: str) -> None:
        """Leaves a marker that belongs to the next message's header."""
        if marker != _END:
            self._scanner.seek(self._scanner.offset - len(marker))
