"""Receives a request's body, and measures it while it arrives."""

import asyncio
from collections.abc import Callable

from starlette.requests import Request

from ds4.server.http import limits
from ds4.server.http.errors import HttpError

# Roughly what Python needs for one parsed value, beside the characters of a string.
_STRUCTURE_BYTES, _SCALAR_BYTES = 100, 30


class BodySize:
    """Counts the JSON values in a body, one chunk at a time. It does not check the syntax."""

    def __init__(self) -> None:
        self.bytes = 0
        self.values = 1
        """Keys are included, and an empty array or object counts twice."""
        self._quotes = self._containers = 0
        self._escaping = False

    @property
    def structures(self) -> int:
        """The values that are strings, arrays or objects."""
        return self._quotes // 2 + self._containers

    @property
    def weight_bytes(self) -> int:
        """An estimate of the memory that the body takes once it is parsed."""
        scalars = max(self.values - self.structures, 0)
        return self.bytes + self.structures * _STRUCTURE_BYTES + scalars * _SCALAR_BYTES

    def add(self, chunk: bytes) -> None:
        """Raises an HttpError once the body is past a limit."""
        self.bytes += len(chunk)
        text = (b"\\" * self._escaping + chunk).replace(b"\\\\", b"").replace(b'\\"', b"")
        self._escaping = text.endswith(b"\\")
        parts = text.split(b'"')
        outside_strings = b"".join(parts[self._quotes % 2 :: 2])
        self._quotes += len(parts) - 1
        opened = outside_strings.count(b"[") + outside_strings.count(b"{")
        self._containers += opened
        self.values += opened + outside_strings.count(b",") + outside_strings.count(b":")
        _check_length(self.bytes)
        if self.values > limits.MAX_VALUES:
            most = f"{limits.MAX_VALUES} JSON values"
            raise HttpError(413, f"the request body holds more than {most}")
        if self.structures > limits.MAX_STRUCTURES:
            most = f"{limits.MAX_STRUCTURES} JSON strings, arrays and objects"
            raise HttpError(413, f"the request body holds more than {most}")


def declared_bytes(request: Request) -> int:
    """The Content-Length, or 0 if there is none. Raises an HttpError past the limit."""
    _check_length(length := int(request.headers.get("content-length", 0)))
    return length


async def receive_body(request: Request, body: bytearray, charge: Callable[[int], None]) -> None:
    """Appends the upload to `body`, and calls `charge` with its weight so far after each chunk.

    Raises an HttpError if it is too large or too slow, or ClientDisconnect.
    """
    size, now = BodySize(), asyncio.get_running_loop().time
    deadline = now() + limits.MAX_UPLOAD_SECONDS
    try:
        async with asyncio.timeout(limits.MAX_UPLOAD_PAUSE_SECONDS) as timeout:
            async for chunk in request.stream():
                size.add(chunk)
                charge(size.weight_bytes)
                body += chunk
                timeout.reschedule(min(now() + limits.MAX_UPLOAD_PAUSE_SECONDS, deadline))
    except TimeoutError:
        raise HttpError(
            408,
            f"the request body must arrive within {limits.MAX_UPLOAD_SECONDS:g} s, and pause for"
            f" at most {limits.MAX_UPLOAD_PAUSE_SECONDS:g} s; {size.bytes} bytes came",
        ) from None


def _check_length(length: int) -> None:
    if length > limits.MAX_BODY_BYTES:
        raise HttpError(413, f"the request body is larger than {limits.MAX_BODY_BYTES >> 20} MiB")
