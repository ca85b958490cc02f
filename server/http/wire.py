"""JSON, server-sent events and NDJSON as they go over the wire."""

import json
import secrets
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from starlette.responses import Response

Json = dict[str, Any]
Frame = Json | str
"""One message of a stream. A string is sent as it is."""

_encoder = json.JSONEncoder(ensure_ascii=False, allow_nan=False, separators=(",", ":"))
# Clients that read a stream with str.splitlines would cut a frame at these.
_LINE_BREAKS = {code: f"\\u{code:04x}" for code in (0x85, 0x2028, 0x2029)}


def dump(value: object) -> str:
    text = _encoder.encode(value)
    return text if text.isascii() else text.translate(_LINE_BREAKS)


def json_response(
    value: Json, status: int = 200, headers: Mapping[str, str] | None = None
) -> Response:
    return Response(dump(value).encode(errors="replace"), status, headers, "application/json")


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)


@dataclass(frozen=True)
class Framing:
    media_type: str
    wrap: Callable[[Json], str]

    def encode(self, frames: list[Frame]) -> bytes:
        text = "".join(frame if isinstance(frame, str) else self.wrap(frame) for frame in frames)
        return text.encode(errors="replace")


DATA_EVENTS = Framing("text/event-stream; charset=utf-8", lambda frame: f"data: {dump(frame)}\n\n")
NAMED_EVENTS = Framing(
    DATA_EVENTS.media_type, lambda frame: f"event: {frame['type']}\ndata: {dump(frame)}\n\n"
)
LINES = Framing("application/x-ndjson", lambda frame: dump(frame) + "\n")
