"""Reads JSON out of a reply as it is written."""

import json
import re

from ds4.chat.output.scanner import Reading, Scanner, Sink

_IN_STRING = re.compile(r'["\\\x00-\x1f]')
# No JSON has < or ` outside a string, so they start the markup after an unclosed value.
_OUTSIDE = re.compile(r'["{}\[\]<`]')
_CLOSERS = {"{": "}", "[": "]"}
_ESCAPES = '"\\/bfnrtu'


def escape(text: str) -> str:
    """Text as it stands inside a JSON string."""
    return json.dumps(text, ensure_ascii=False)[1:-1]


def read_arguments(scanner: Scanner, sink: Sink) -> Reading[bool]:
    """Passes a JSON object on. False if a limit cut it.

    Mends what models get wrong: line breaks and stray backslashes in strings, missing closers,
    and an object written as a string.
    """
    yield from scanner.spaces()
    first = yield from scanner.peek()
    if first != "{":
        text = (yield from read_string(scanner)) if first == '"' else None
        if text is None and scanner.cut and scanner.exhausted:
            return False
        sink(text or "{}")
        return True

    closers: list[str] = []
    while char := (yield from _pass_until(scanner, _OUTSIDE, sink)):
        if char in "<`":
            break
        scanner.take(1)
        if char == '"':
            sink(char)
            yield from _pass_string(scanner, sink)
        elif char in _CLOSERS:
            sink(char)
            closers.append(_CLOSERS[char])
        else:
            sink(closers.pop())
            if not closers:
                return True
    if not char and scanner.cut:
        return False
    sink("".join(reversed(closers)))
    return True


def read_string(scanner: Scanner) -> Reading[str | None]:
    """The value of the JSON string that comes next, if one does."""
    if not (yield from scanner.accept_spaced('"')):
        return None
    parts = ['"']
    yield from _pass_string(scanner, parts.append)
    try:
        return str(json.loads("".join(parts))).encode(errors="replace").decode()
    except ValueError:
        return None


def _pass_string(scanner: Scanner, sink: Sink) -> Reading[None]:
    """Passes on the rest of a string, with its closing quote."""
    while char := (yield from _pass_until(scanner, _IN_STRING, sink)):
        scanner.take(1)
        if char == '"':
            break
        if char == "\\" and (following := (yield from scanner.peek())) and following in _ESCAPES:
            sink(char + scanner.take(1))
        else:
            sink(escape(char))
    if char or not scanner.cut:
        sink('"')


def _pass_until(scanner: Scanner, pattern: re.Pattern[str], sink: Sink) -> Reading[str]:
    """Passes text on up to a character, which is left unread. Empty at the end."""
    while (yield from scanner.peek()):
        match = pattern.search(scanner.unread)
        sink(scanner.take(match.start() if match else len(scanner.unread)))
        if match:
            return match[0]
    return ""
