"""Collects what a reader finds in a reply, as deltas and as one message."""

import secrets
from collections.abc import Sequence
from dataclasses import dataclass, field

from ds4.chat.conversation import Message, Tool, ToolCall
from ds4.chat.output.deltas import CallArguments, CallStart, Delta, Reasoning, Text
from ds4.chat.output.scanner import Markers


@dataclass
class _Call:
    id: str
    name: str
    arguments: list[str] = field(default_factory=list)


class _Trimmer:
    """Holds trailing whitespace back until something follows it."""

    def __init__(self) -> None:
        self._held: list[str] = []

    def pass_on(self, text: str) -> str:
        body = text.rstrip()
        ready = self.release() + body if body else ""
        self._held.append(text[len(body) :])
        return ready

    def release(self) -> str:
        held, self._held = "".join(self._held), []
        return held


class MessageBuilder:
    """Applies stop strings to the text, and trims the whitespace around thoughts and calls."""

    def __init__(self, stop: Sequence[str], tools: Sequence[Tool] = (), *, single: bool) -> None:
        self.tools = {tool.name: tool for tool in tools}
        self.over = False
        """The reply has ended early, and whatever is added from now on is ignored."""
        self.stop_string: str | None = None
        self.calls_last = True
        """No text or reasoning has followed a call."""
        self.call_open = False
        self._single = single
        self._stops = Markers(*stop)
        self._possible_stop = ""
        self._deltas: list[Delta] = []
        self._reasoning: list[str] = []
        self._text: list[str] = []
        self._calls: list[_Call] = []
        self._reasoning_trimmer, self._text_trimmer = _Trimmer(), _Trimmer()

    @property
    def call_count(self) -> int:
        return len(self._calls)

    @property
    def has_text(self) -> bool:
        return bool(self._text or self._possible_stop)

    def add_reasoning(self, text: str) -> None:
        if not self.over and (text := self._reasoning_trimmer.pass_on(text)):
            self.calls_last = not self._calls
            self._reasoning.append(text)
            self._deltas.append(Reasoning(text))

    def add_text(self, text: str) -> None:
        if self.over:
            return
        text = self._possible_stop + text
        end, self.stop_string = self._stops.find(text)
        self.over = self.stop_string is not None
        self._possible_stop = "" if self.over else text[end:]
        self._show(text[:end])

    def answer_with_reasoning(self) -> None:
        """Repeats the reasoning as the answer, if the reply has nothing else."""
        if not self._text and not self._calls:
            self.add_text("".join(self._reasoning))

    def start_call(self, name: str, id_suffix: str = "") -> None:
        self._release_possible_stop()
        if self._single and self._calls:
            self.over = True
        if not self.over:
            call = _Call(f"call_{secrets.token_hex(8)}{id_suffix}", name)
            self._deltas.append(CallStart(len(self._calls), call.id, name))
            self._calls.append(call)
            self.call_open = True

    def add_arguments(self, text: str) -> None:
        if text and not self.over:
            self._calls[-1].arguments.append(text)
            self._deltas.append(CallArguments(len(self._calls) - 1, text))

    def end_call(self) -> None:
        self.call_open = False

    def add_call(self, name: str, arguments: str) -> None:
        self.start_call(name)
        self.add_arguments(arguments)
        self.end_call()

    def flush(self) -> None:
        self._release_possible_stop()
        if not self._calls:
            self._append_text(self._text_trimmer.release())

    def take_deltas(self) -> list[Delta]:
        deltas, self._deltas = self._deltas, []
        return deltas

    def message(self) -> Message:
        return Message(
            "assistant",
            "".join(self._text),
            "".join(self._reasoning) or None,
            tuple(ToolCall(call.id, call.name, "".join(call.arguments)) for call in self._calls),
        )

    def _release_possible_stop(self) -> None:
        self._show(self._possible_stop)
        self._possible_stop = ""

    def _show(self, text: str) -> None:
        # Whitespace before a call belongs to the call's markup.
        self._append_text(self._text_trimmer.pass_on(text) if self.tools else text)

    def _append_text(self, text: str) -> None:
        if text:
            self.calls_last = not self._calls
            self._text.append(text)
            self._deltas.append(Text(text))
