"""The two ways a reply reaches its client: as a stream, or whole."""

from collections.abc import Iterable
from time import monotonic

from starlette.types import Message, Send

from ds4.errors import Ds4Error
from ds4.server.common.encoder import Encoder
from ds4.server.http.errors import Problem
from ds4.server.http.wire import Frame, dump

# A whole reply holds its headers back for this many keep-alive intervals, because sending
# them gives up the chance to report a failure by status.
_PATIENCE = 6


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

    async def write(self, data: bytes, *, last: bool = False) -> None:
        self._written = monotonic()
        await self._put({"type": "http.response.body", "body": data, "more_body": not last})

    async def _put(self, message: Message) -> None:
        self.blocked = True
        await self._send(message)
        self.blocked = False


class Streamed:
    def __init__(self, encoder: Encoder, connection: Connection, keep_alive: float) -> None:
        self._encoder = encoder
        self._connection = connection
        self._keep_alive = keep_alive

    async def begin(self) -> None:
        await self._connection.start(self._encoder.framing.media_type)

    async def advance(self, frames: list[Frame]) -> None:
        if frames:
            await self._write(frames)
        elif self._connection.silence >= self._keep_alive:
            await self._write(self._encoder.keep_alive())

    async def end(self, frames: list[Frame]) -> None:
        await self._write([*frames, *self._encoder.end()], last=True)

    async def fail(self, frames: list[Frame], error: Ds4Error) -> None:
        await self._write([*frames, *self._encoder.fail(Problem.of(error))], last=True)

    async def _write(self, frames: Iterable[Frame], *, last: bool = False) -> None:
        await self._connection.write(self._encoder.framing.encode(list(frames)), last=last)


class Whole:
    """One JSON body. A slow one is led by newlines, which parsers skip and idle timers count."""

    def __init__(self, encoder: Encoder, connection: Connection, keep_alive: float) -> None:
        self._encoder = encoder
        self._connection = connection
        self._keep_alive = keep_alive

    async def begin(self) -> None:
        pass

    async def advance(self, frames: list[Frame]) -> None:
        connection = self._connection
        if not connection.started and connection.silence >= self._keep_alive * _PATIENCE:
            await connection.start("application/json")
        if connection.started and connection.silence >= self._keep_alive:
            await connection.write(b"\n")

    async def end(self, frames: list[Frame]) -> None:
        body = dump(self._encoder.whole()).encode(errors="replace")
        if not self._connection.started:
            await self._connection.start("application/json", len(body))
        await self._connection.write(body, last=True)

    async def fail(self, frames: list[Frame], error: Ds4Error) -> None:
        if not self._connection.started:
            raise error
        # The body is left unfinished, which breaks the connection: no client then takes the
        # 200 for a success.
        for frame in self._encoder.fail(Problem.of(error)):
            await self._connection.write(dump(frame).encode(errors="replace"))
