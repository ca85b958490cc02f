"""Runs requests on the service for as long as their clients listen."""

import asyncio
import logging
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from ds4.server.common.reply import Reply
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
        self, reply: Reply, *requests: ChatRequest | CompletionRequest, stream: bool
    ) -> Response:
        """The choices of several requests are numbered through."""
        return _Exchange(self, reply, requests, stream)

    @contextmanager
    def place(self, feed: EventQueue, replies: int) -> Iterator[None]:
        """A place in the queue, for as long as the block runs."""
        if sum(self._open.values()) + replies > MAX_OPEN_REPLIES:
            raise BusyError(f"the queue of {MAX_OPEN_REPLIES} replies is full; try again shortly")
        self._open[feed] = replies
        try:
            yield
        finally:
            del self._open[feed]

    def interrupt(self) -> None:
        """End every open response with an error that its client can read."""
        for feed in self._open:
            feed.put(Failed(0, ShutdownError()))


class _Exchange(Response):
    def __init__(
        self,
        gateway: Gateway,
        reply: Reply,
        requests: Sequence[ChatRequest | CompletionRequest],
        stream: bool,
    ) -> None:
        self._gateway = gateway
        self._reply = reply
        self._requests = requests
        self._delivery = Streamed if stream else Whole
        self._feed = EventQueue(eager=stream)
        self._unfinished = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        gateway = self._gateway
        replies = sum(request.generation.n for request in self._requests)
        with gateway.place(self._feed, replies), ExitStack() as cleanup:
            for request in self._requests:
                emit = partial(self._feed.put, first_choice=self._unfinished)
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
        delivery = self._delivery(self._reply, connection, self._gateway.keep_alive)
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
        for event in await self._feed.take():
            self._gateway.metrics.observe(event)
            if isinstance(event, Failed):
                self._unfinished = 0
                await delivery.fail(frames, event.error)
                return
            frames.extend(self._reply.add(event))
            if isinstance(event, Finished):
                self._unfinished -= 1
                if not self._unfinished:
                    await delivery.end(frames)
                    return
        await delivery.advance(frames)

    async def _await_disconnect(self, receive: Receive) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        self._feed.wake()

    async def _tick(self, connection: Connection, patience: asyncio.Timeout) -> None:
        # One timer for the response is cheaper than a timeout around each token.
        while not self._is_stalled(connection):
            await asyncio.sleep(self._gateway.keep_alive)
            self._feed.wake()
        patience.reschedule(0)

    def _is_stalled(self, connection: Connection) -> bool:
        return connection.blocked and (
            self._feed.backlog > MAX_BACKLOG or connection.silence > MAX_STALL_SECONDS
        )
