"""Reads the replies of gpt-oss: a run of messages, each with a header that names its channel."""

import re

from ds4.chat.output.reader import Reader
from ds4.chat.output.scanner import Markers, Reading
from ds4.chat.tools.json_text import read_arguments

_AUTHOR = "<|start|>assistant"
_HEADER_STARTS = ("<|channel|>", "<|constrain|>", "<|message|>", "to=")
_HEADER_MARKS = Markers("<|message|>", "to=functions.")
_RECIPIENT = re.compile(r"to=(?:functions\.)?([^\s<]+)")
_END = Markers("<|end|>")


class HarmonyReader(Reader):
    def read(self, *, skip_space: bool) -> Reading[None]:
        scanner, reply = self._scanner, self._reply
        if self._plan.start == "thinking":
            yield from self._analysis()
        else:
            self._constraint.begin_reply()
        while self._plan.start != "answering" and not scanner.exhausted:
            yield from scanner.accept_spaced(_AUTHOR)
            start = scanner.offset
            header = yield from self._header()
            if header is None:
                break
            recipient = _RECIPIENT.search(header)
            if recipient and self._plan.calls:
                self.calls_offset = None if reply.call_count else start
                yield from self._call(recipient[1])
            elif "<|channel|>analysis" in header:
                self.thought_offset = start if self.thought_offset is None else self.thought_offset
                yield from self._analysis()
            elif "<|channel|>commentary" in header:
                yield from scanner.until(_END, reply.say)
            else:
                break
        if self._plan.json_answer:
            yield from self._answer()
        elif (yield from scanner.until(_END, reply.say)):
            reply.over = True

    def _header(self) -> Reading[str | None]:
        """None, with the text left unread, if the model wrote no header."""
        scanner, header = self._scanner, ""
        start = scanner.offset
        found = yield from scanner.accept_spaced(*_HEADER_STARTS)
        if found:
            scanner.rewind(start)
        while found and found != "<|message|>":
            text, found = yield from scanner.head(_HEADER_MARKS)
            header += text + (found or "")
            if found == "to=functions." and self._plan.calls:
                channel = "<|channel|>commentary" if "<|channel|>" in header else ""
                self._constraint.begin_call(f"{channel} to=functions.")
        if found:
            return header
        if scanner.cut and scanner.ends_within(_AUTHOR, *_HEADER_STARTS):
            scanner.take(len(scanner.unread))
        else:
            scanner.rewind(start)
        return None

    def _analysis(self) -> Reading[None]:
        self._open_thought()
        if not self._plan.continues:
            yield from self._scanner.spaces()
        if (yield from self._scanner.until(_END, self._reply.reason)):
            self._reply.reason("\n\n")  # Shown only if more reasoning follows.
            self._close_thought()

    def _call(self, name: str) -> Reading[None]:
        self._reply.start_call(name)
        if (yield from read_arguments(self._scanner, self._reply.add_arguments)):
            self._reply.end_call()
        yield from self._scanner.until(Markers("<|end|>", "<|call|>"), lambda _: None)
