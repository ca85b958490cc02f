"""Puts tool calls back into later prompts exactly as they were sampled.

A template writes a call in its own spacing and key order, and clients reorder keys. Either
would end the cached prefix at the call. So the template gets a placeholder, and the stretch it
makes of that is replaced with the sampled tokens.
"""

import json
import threading
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from cachetools import LRUCache

from ds4.chat.conversation import Message, ToolCall
from ds4.chat.prompt.escaping import Escaper
from ds4.chat.tokenizer import Tokenizer
from ds4.chat.tools.base import CallFormat

_CAPACITY = 1_000_000
"""Tokens remembered in all."""


@dataclass(frozen=True)
class SampledTurn:
    message: Message
    tokens: Sequence[int]
    open_thought: str
    """The part of the thought that was in the prompt."""
    thought_offset: int | None
    calls_offset: int
    """The offsets are in characters of the reply's text."""


@dataclass(frozen=True)
class Replay:
    """Escaped text to put in place of a placeholder."""

    calls: str
    from_thought: str | None
    """The thought, the text and the calls. None unless the client sent all of them back."""
    text: str
    """The turn's text, without the whitespace around it."""
    after_text: str
    """The calls, with the whitespace that the model wrote between the text and them."""


@dataclass(frozen=True)
class _Remembered:
    turn: SampledTurn
    tokenizer: Tokenizer
    escaper: Escaper

    @cached_property
    def replay(self) -> Replay | None:
        """Made at first use, off the engine thread. None if the tokens are not valid UTF-8."""
        turn = self.turn
        pieces = list(map(self.tokenizer.token_bytes, turn.tokens))
        try:
            text = b"".join(pieces).decode()
        except UnicodeDecodeError:
            return None

        def tail(offset: int) -> str:
            skip, index = len(text[:offset].encode()), 0
            while skip > 0:
                skip -= len(pieces[index])
                index += 1
            straddling = pieces[index - 1][skip:].decode(errors="replace") if skip else ""
            return straddling + self.escaper.spell(turn.tokens[index:])

        thought = turn.thought_offset
        return Replay(
            calls=tail(turn.calls_offset),
            from_thought=None if thought is None else turn.open_thought + tail(thought),
            text=self.escaper.escape(turn.message.content.strip()),
            after_text=tail(len(text[: turn.calls_offset].rstrip())),
        )


class CallMemory:
    """The latest turns that called tools, by their first call's id."""

    def __init__(self, tokenizer: Tokenizer, escaper: Escaper, capacity: int = _CAPACITY) -> None:
        self._tokenizer, self._escaper = tokenizer, escaper
        self._turns = LRUCache[str, _Remembered](capacity, lambda each: len(each.turn.tokens))
        self._lock = threading.Lock()

    def remember(self, turn: SampledTurn) -> None:
        if len(turn.tokens) <= self._turns.maxsize:
            with self._lock:
                self._turns[turn.message.tool_calls[0].id] = _Remembered(
                    turn, self._tokenizer, self._escaper
                )

    def turns(self) -> list[SampledTurn]:
        """Plain data, which another memory for the same tokenizer can `remember`."""
        with self._lock:
            return [each.turn for each in self._turns.values()]

    def recall(self, message: Message) -> Replay | None:
        """None if the calls are unknown, or the client changed what they mean."""
        with self._lock:
            remembered = self._turns.get(message.tool_calls[0].id)
        if remembered is None or (replay := remembered.replay) is None:
            return None
        sampled = remembered.turn.message
        if sampled.tool_calls != message.tool_calls and _meaning(sampled) != _meaning(message):
            return None
        echoed = (
            sampled.reasoning == (message.reasoning or "").strip()
            and sampled.content.strip() == message.content.strip()
        )
        return replay if echoed else replace(replay, from_thought=None)


def placeholder(number: int, part: str) -> str:
    """No message can hold this, because the escaper rewrites its brackets."""
    return f"\ufdd1{part}{number}\ufdd1"


def splice(
    text: str, replays: Sequence[Replay], format: CallFormat, ending: str, opener: str
) -> str | None:
    """Replaces each placeholder turn. None if the template wrote one in an unforeseen way.

    `ending` follows the last call's value, and `opener` opens a thought.
    """
    parts, cursor = [], 0
    for number, replay in enumerate(replays):
        first = text.find(placeholder(number, "first"), cursor)
        last = text.find(placeholder(number, "last") + ending, first)
        start = format.calls_start(text, cursor, first)
        if min(first, last, start) < 0 or ending in text[start:first]:
            return None
        sampled = replay.calls
        thought = text.find(placeholder(number, "thought"), cursor, start)
        if thought >= 0 and replay.from_thought:
            start, sampled = text.rfind(opener, cursor, thought), replay.from_thought
            if start < 0 or text[start + len(opener) : thought].strip():
                return None
        elif replay.text and (before := text[cursor:start].rstrip()).endswith(replay.text):
            start, sampled = cursor + len(before), replay.after_text
        parts += [text[cursor:start], sampled]
        cursor = last + len(placeholder(number, "last") + ending)
    return "".join([*parts, text[cursor:]])


def _meaning(message: Message) -> list[tuple[str, str]]:
    return list(map(call_meaning, message.tool_calls))


def call_meaning(call: ToolCall) -> tuple[str, str]:
    """Equal for two calls that differ only in how a client has written them back."""
    try:
        # Clients in Go and JavaScript write 1.0 back as 1.
        value = json.loads(call.arguments, parse_float=_plain_number)
        return call.name, json.dumps(value, sort_keys=True)
    except (ValueError, RecursionError):
        return call.name, call.arguments


def _plain_number(text: str) -> float:
    number = float(text)
    return int(number) if number.is_integer() else number
