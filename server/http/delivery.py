"""The two ways a reply reaches its client: as a stream, or whole."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Coroutine, Iterable, Iterator
from contextlib import contextmanager
from time import monotonic

from starlette.responses import Response
from starlette.types import Message, Receive, Send

from ds4.errors import Ds4Error
from ds4.server.common.encoder import Encoder
from ds4.server.http.errors import Problem
from ds4.server.http.wire import Frame, encode_pieces

# A whole reply holds its headers back for this many keep-alive intervals, because sending
# them gives up the chance to report a failure by status.
_HEADER_DELAY_INTERVALS = 6
_WRITE_BYTES = 256 * 2**10


class RunningResponse(Response, ABC):
    """A response whose work has begun."""

    @abstractmethod
    def close(self) -> None:
        """Called once, after the last byte or in place of sending any."""


@contextmanager
def running(work: Coroutine[None, None, None]) -> Iterator[asyncio.Task[None]]:
    """Runs a task beside the block, and cancels it when the block ends."""
    task = asyncio.create_task(work)
    try:
        yield task
    finally:
        task.cancel()


async def until_disconnect(receive: Receive) -> None:
    """Call it only once the whole body has been read."""
    while (await receive())["type"] != "http.disconnect":
        pass


class Connection:
    """The sending half of a 200 response, which knows how long it has been silent."""

    def __init__(self, send: Send) -> None:
        self._send = send
        self._written = monotonic()
        self.started = False
        self.blocked = False
        """Seen from another task, this means that the client has yet to read earlier writes."""

    @property
    def silence(self) -> float:
        return monotonic() - self._written

    async def start(self, media_type: str, length: int | None = None) -> None:
        headers = {"content-type": media_type, "cache-control": "no-cache"}
        if length is None:
            headers["x-accel-buffering"] = "no"  # Or nginx holds the chunks back.
        else:
            headers["content-length"] = str(length)
        raw = [(name.encode(), value.encode()) for name, value in headers.items()]
        self.started = True
        await self._put({"type": "http.response.start", "status": 200, "headers": raw})

    async def write(self, pieces: Iterable[bytes], *, last: bool = False) -> None:
        """Sends the pieces in writes of a bounded size, and lets other tasks run between them."""
        chunks = _chunks(pieces)
        chunk = next(chunks)
        for following in chunks:
            await self._write_chunk(chunk, last=False)
            await asyncio.sleep(0)
            chunk = following
        await self._write_chunk(chunk, last=last)

    async def _write_chunk(self, data: bytes, *, last: bool) -> None:
        self._written = monotonic()
        await self._put({"type": "http.response.body", "body": data, "more_body": not last})

    async def _put(self, message: Message) -> None:
        self.blocked = True
        await self._send(message)
        self.blocked = False


def _chunks(pieces: Iterable[bytes]) -> Iterator[bytes]:
    """Yields at least one chunk."""
    chunk = bytearray()
    for piece in pieces:
        rest = memoryview(piece)
        while len(rest) > (free_bytes := _WRITE_BYTES - len(chunk)):
            yield bytes(chunk + rest[:free_bytes])
            chunk, rest = bytearray(), rest[free_bytes:]
        chunk += rest
    yield bytes(chunk)


class _Delivery(Connection):
    def __init__(self, send: Send, encoder: Encoder, keep_alive: float) -> None:
        super().__init__(send)
        self._encoder = encoder
        self._keep_alive = keep_alive


class Streamed(_Delivery):
    def encode(self, frames: list[Frame], *, last: bool) -> list[bytes]:
        """The pieces to send for these frames. It sends nothing, so any thread may call it."""
        return list(self._encoder.framing.pieces([*frames, *(self._encoder.end() if last else ())]))

    async def begin(self) -> None:
        """Without this call, the status waits for the first frame or keep-alive."""
        if not self.started:
            await self.start(self._encoder.framing.media_type)

    async def advance(self, pieces: list[bytes]) -> None:
        if pieces or self.silence >= self._keep_alive:
            await self.begin()
            framing = self._encoder.framing
            await self.write(pieces or framing.pieces(self._encoder.keep_alive()))

    async def end(self, pieces: list[bytes]) -> None:
        await self.begin()
        await self.write(pieces, last=True)

    async def fail(self, pieces: list[bytes], error: Ds4Error) -> None:
        if not (self.started or pieces):
            raise error
        failure = self._encoder.framing.pieces(self._encoder.fail(Problem.of(error)))
        await self.end([*pieces, *failure])


class Whole(_Delivery):
    """One JSON body. A slow one is led by newlines, which parsers skip and idle timers count."""

    def encode(self, frames: list[Frame], *, last: bool) -> list[bytes]:
        """Nothing, until it is the whole body. It sends nothing, so any thread may call it."""
        return encode_pieces(self._encoder.whole()) if last else []

    async def begin(self) -> None:
        pass

    async def advance(self, pieces: list[bytes]) -> None:
        header_delay = self._keep_alive * _HEADER_DELAY_INTERVALS
        if not self.started and self.silence >= header_delay:
            await self.start("application/json")
        if self.started and self.silence >= self._keep_alive:
            await self.write([b"\n"])

    async def end(self, pieces: list[bytes]) -> None:
        if not self.started:
            await self.start("application/json", sum(map(len, pieces)))
        await self.write(pieces, last=True)

    async def fail(self, pieces: list[bytes], error: Ds4Error) -> None:
        if not self.started:
            raise error
        # The body is left unfinished, which breaks the connection: no client then takes the
        # 200 for a success.
        for frame in self._encoder.fail(Problem.of(error)):
            await self.write(encode_pieces(frame))


Delivery = Streamed | Whole
