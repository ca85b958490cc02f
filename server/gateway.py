"""Runs requests on the service for as long as their clients listen."""

import asyncio
import logging
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from ds4.server.common.encoder import Encoder
from ds4.server.http.delivery import Connection, Streamed, Whole
from ds4.server.http.errors import BusyError, ShutdownError
from ds4.server.http.event_queue import EventQueue
from ds4.server.http.limits import MAX_BACKLOG, MAX_OPEN_REPLIES, MAX_STALL_SECONDS
from ds4.server.http.wire import Frame
from ds4.server.metrics import Metrics
from ds4.service.events import Failed, Finished
from ds4.service.requests import ChatRequest, CompletionRequest
from ds4.service.service import Service

logger = logging.getLogger(__name__)

KEEP_ALIVE_SECONDS = 5.0


class Gateway:
    def __init__(self, service: Service, keep_alive: float = KEEP_ALIVE_SECONDS) -> None:
        self.service = service
        self.keep_alive = keep_alive
        self.metrics = Metrics(service)
        self._open: dict[EventQueue, int] = {}
        """Each open response, with its number of replies."""

    def respond(
        self, encoder: Encoder, *requests: ChatRequest | CompletionRequest, stream: bool
    ) -> Response:
        """Choices are numbered from 0 across all the requests, in order."""
        return _Exchange(self, encoder, requests, stream)

    @contextmanager
    def place(self, events: EventQueue, replies: int) -> Iterator[None]:
        """Counts `replies` as open while the block runs. Raises BusyError past the limit."""
        if sum(self._open.values()) + replies > MAX_OPEN_REPLIES:
            raise BusyError(f"the queue of {MAX_OPEN_REPLIES} replies is full; try again shortly")
        self._open[events] = replies
        try:
            yield
        finally:
            del self._open[events]

    def interrupt(self) -> None:
        """End every open response with an error that its client can read."""
        for events in self._open:
            events.put(Failed(0, ShutdownError()))


class _Exchange(Response):
    def __init__(
        self,
        gateway: Gateway,
        encoder: Encoder,
        requests: Sequence[ChatRequest | CompletionRequest],
        stream: bool,
    ) -> None:
        self._gateway = gateway
        self._encoder = encoder
        self._requests = requests
        self._delivery = Streamed if stream else Whole
        self._events = EventQueue(eager=stream)
        self._unfinished = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        gateway = self._gateway
        replies = sum(request.generation.n for request in self._requests)
        with gateway.place(self._events, replies), ExitStack() as cleanup:
            for request in self._requests:
                emit = partial(self._events.put, first_choice=self._unfinished)
                handle = await asyncio.to_thread(gateway.service.submit, request, emit)
                # Closing starts the turn's cache work, so it must follow the last byte.
                cleanup.callback(handle.close)
                self._unfinished += request.generation.n
            cleanup.callback(lambda: gateway.metrics.abandon(self._unfinished))
            try:
                await self._deliver(receive, Connection(send))
            except TimeoutError:
                logger.warning("Dropping a client that has stopped reading its reply")

    async def _deliver(self, receive: Receive, connection: Connection) -> None:
        delivery = self._delivery(self._encoder, connection, self._gateway.keep_alive)
        async with asyncio.timeout(None) as patience:
            disconnect = asyncio.create_task(self._await_disconnect(receive))
            ticks = asyncio.create_task(self._tick(connection, patience))
            try:
                await delivery.begin()
                while self._unfinished and not disconnect.done():
                    await self._relay(delivery)
            finally:
                disconnect.cancel()
                ticks.cancel()

    async def _relay(self, delivery: Streamed | Whole) -> None:
        frames: list[Frame] = []
        for event in await self._events.take():
            self._gateway.metrics.observe(event)
            if isinstance(event, Failed):
                self._unfinished = 0
                await delivery.fail(frames, event.error)
                return
            frames.extend(self._encoder.add(event))
            if isinstance(event, Finished):
                self._unfinished -= 1
                if not self._unfinished:
                    await delivery.end(frames)
                    return
        await delivery.advance(frames)

    async def _await_disconnect(self, receive: Receive) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        self._events.wake()

    async def _tick(self, connection: Connection, patience: asyncio.Timeout) -> None:
        # One timer for the response is cheaper than a timeout around each token.
        while not self._is_stalled(connection):
            await asyncio.sleep(self._gateway.keep_alive)
            self._events.wake()
        patience.reschedule(0)

    def _is_stalled(self, connection: Connection) -> bool:
        return connection.blocked and (
            self._events.backlog > MAX_BACKLOG or connection.silence > MAX_STALL_SECONDS
        )
