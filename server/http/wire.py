"""JSON, server-sent events and NDJSON as they go over the wire."""

import json
import secrets
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from starlette.responses import Response

Json = dict[str, Any]
Frame = Json | str
"""One message of a stream. A string is sent as it is."""

# The json module cannot insert finished JSON, so it writes this string, which is then replaced.
_PLACEHOLDER = secrets.token_hex(16)


class JsonArray:
    """An array that encodes each item as it is added, and keeps only the bytes.

    Those take a tenth of the memory of nested dicts and lists, and a reply that holds the array
    is sent without one long call to the encoder.
    """

    def __init__(self, items: Iterable[object] = ()) -> None:
        self._items = [encode(item) for item in items]

    def __len__(self) -> int:
        return len(self._items)

    def append(self, item: object) -> None:
        self._items.append(encode(item))

    def extend(self, other: "JsonArray") -> None:
        self._items += other._items

    def pieces(self) -> list[bytes]:
        separated = [b","] * (2 * len(self._items) - 1)
        separated[::2] = self._items
        return [b"[", *separated, b"]"]


def encode_pieces(value: object) -> list[bytes]:
    """The value's JSON in UTF-8, to be joined. The bytes of a JsonArray in it are not copied."""
    arrays: list[JsonArray] = []

    def set_aside(array: object) -> str:
        if not isinstance(array, JsonArray):
            raise TypeError(f"a {type(array).__name__} cannot be written as JSON")
        arrays.append(array)
        return _PLACEHOLDER

    text = json.dumps(
        value, ensure_ascii=False, allow_nan=False, separators=(",", ":"), default=set_aside
    )
    if not text.isascii():
        # Clients that read a stream with str.splitlines would cut a frame at these.
        for line_break in "\x85\u2028\u2029":
            text = text.replace(line_break, f"\\u{ord(line_break):04x}")
    data = text.encode(errors="replace")
    if not arrays:
        return [data]
    first, *rest = data.split(f'"{_PLACEHOLDER}"'.encode())
    pieces = [first]
    for array, following in zip(arrays, rest, strict=True):
        pieces += [*array.pieces(), following]
    return pieces


def encode(value: object) -> bytes:
    return b"".join(encode_pieces(value))


def dump(value: object) -> str:
    return encode(value).decode()


def json_response(
    value: Json, status: int = 200, headers: Mapping[str, str] | None = None
) -> Response:
    return Response(encode(value), status, headers, "application/json")


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)


@dataclass(frozen=True)
class Framing:
    media_type: str
    before: Callable[[Json], str]
    """Gives the text that precedes a frame's JSON."""
    after: bytes

    def pieces(self, frames: Iterable[Frame]) -> Iterator[bytes]:
        for frame in frames:
            if isinstance(frame, str):
                yield frame.encode()
            else:
                yield self.before(frame).encode()
                yield from encode_pieces(frame)
                yield self.after


_EVENT_STREAM = "text/event-stream; charset=utf-8"
DATA_EVENTS = Framing(_EVENT_STREAM, lambda frame: "data: ", b"\n\n")
NAMED_EVENTS = Framing(_EVENT_STREAM, lambda frame: f"event: {frame['type']}\ndata: ", b"\n\n")
LINES = Framing("application/x-ndjson", lambda frame: "", b"\n")
