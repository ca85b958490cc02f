"""Runs requests on the service for as long as their clients listen."""

import asyncio
import logging
import threading
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from ds4.model.library.local_model import Kind, LocalModel
from ds4.server.common.encoder import Encoder
from ds4.server.common.keep_alive import read_keep_alive
from ds4.server.http.delivery import (
    Delivery,
    RunningResponse,
    Streamed,
    Whole,
    running,
    until_disconnect,
)
from ds4.server.http.errors import HttpError, ShutdownError
from ds4.server.http.event_queue import BATCH_EVENTS, EventQueue
from ds4.server.http.intake import Intake
from ds4.server.http.limits import MAX_BACKLOG, MAX_OPEN_REPLIES, MAX_STALL_SECONDS
from ds4.server.http.wire import Frame, Json, json_response
from ds4.server.leases import AwaitingModel, Leased
from ds4.server.metrics import Metrics
from ds4.service.events import Event, Failed, Finished, PromptScored
from ds4.service.models.registry import Registry
from ds4.service.requests import ChatRequest, CompletionRequest, Handle
from ds4.service.service import Service

logger = logging.getLogger(__name__)

KEEP_ALIVE_SECONDS = 5.0


@dataclass(frozen=True)
class Target:
    """The model that will answer a request. It may not be loaded yet."""

    model: LocalModel
    keep_seconds: float | None
    """How long the request asks for it to stay loaded afterwards."""

    @property
    def name(self) -> str:
        return self.model.name


class Gateway:
    """All its methods but `interrupt` may block, so they are for endpoints, on worker threads."""

    def __init__(self, models: Registry, keep_alive: float = KEEP_ALIVE_SECONDS) -> None:
        self.models = models
        self.keep_alive = keep_alive
        self.intake = Intake()
        self.metrics = Metrics(models, self.intake)
        self._lock = threading.Lock()
        self._open: dict[EventQueue, int] = {}
        """Each open response, with its number of replies."""
        self._handles: dict[str, list[Handle]] = {}
        """By their response's id."""

    def target(self, raw: Json, kind: Kind | None = "chat") -> Target:
        name = raw.get("model")
        model = self.models.resolve(name if isinstance(name, str) else "", kind)
        return Target(model, read_keep_alive(raw.get("keep_alive")))

    def with_model(
        self,
        target: Target,
        answer: Callable[[Any], Response],
        encoder: Encoder | None = None,
        stream: bool = False,
    ) -> Response:
        """Calls `answer` once the model is loaded, and keeps it so until the response has ended.

        `answer` gets a Service or an EncoderService, by the target's kind, and must not ask for a
        model again. `encoder` writes the keep-alives during a load.
        """
        lease = self.models.acquire(target.model, target.keep_seconds)
        if lease.ready.done():
            try:
                return Leased(lease, answer(lease.ready.result()))
            except BaseException:
                lease.release()
                raise
        kind = Streamed if stream else Whole
        delivery = partial(kind, encoder=encoder, keep_alive=self.keep_alive) if encoder else None
        return AwaitingModel(lease, answer, delivery, self.keep_alive)

    def with_chat_model(self, raw: Json, answer: Callable[[Service], Json]) -> Response:
        """For a route that only asks the model something, such as how it tokenizes."""
        return self.with_model(self.target(raw), lambda service: json_response(answer(service)))

    def respond(
        self,
        target: Target,
        encoder: Encoder,
        *requests: ChatRequest | CompletionRequest,
        stream: bool,
    ) -> Response:
        """Submits the requests once the model is loaded. The response relays their events.

        Choices are numbered from 0 across all the requests, in order.
        """
        return self.with_model(
            target, partial(self._submit, encoder, requests, stream), encoder, stream
        )

    def answer_now(self, id: str) -> bool:
        """Closes the thoughts of the open response with this id. False if there is none."""
        handles = self._handles.get(id, [])
        for handle in handles:
            handle.answer_now()
        return bool(handles)

    def interrupt(self) -> None:
        """Ends every open request with an error that its client can read."""
        self.intake.stop()
        with self._lock:
            for events in self._open:
                events.put(Failed(0, ShutdownError()))

    def _submit(
        self,
        encoder: Encoder,
        requests: Sequence[ChatRequest | CompletionRequest],
        stream: bool,
        service: Service,
    ) -> Response:
        encoder.prepare(service)
        events, replies = EventQueue(eager=stream), 0
        with ExitStack() as cleanup:
            self._add_open(events, sum(request.generation.n for request in requests))
            cleanup.callback(self._remove_open, events)
            handles: list[Handle] = []
            if encoder.id is not None:
                self._handles[encoder.id] = handles
                cleanup.callback(self._handles.pop, encoder.id)
            for request in requests:
                handle = service.submit(request, partial(events.put, first_choice=replies))
                # Closing starts the turn's cache work, so it must follow the last byte.
                cleanup.callback(handle.close)
                handles.append(handle)
                replies += request.generation.n
            chats = (each.chat for each in requests if isinstance(each, ChatRequest))
            has_images = any(message.images for chat in chats for message in chat.messages)
            return _Exchange(self, encoder, events, replies, stream, has_images, cleanup.pop_all())

    def _add_open(self, events: EventQueue, replies: int) -> None:
        with self._lock:
            if sum(self._open.values()) + replies > MAX_OPEN_REPLIES:
                cause = f"the queue of {MAX_OPEN_REPLIES} replies is full"
                raise HttpError(429, f"{cause}; try again shortly")
            self._open[events] = replies

    def _remove_open(self, events: EventQueue) -> None:
        with self._lock:
            del self._open[events]


@dataclass
class _Exchange(RunningResponse):
    gateway: Gateway
    encoder: Encoder
    events: EventQueue
    unfinished: int
    """How many of its replies are still open."""
    stream: bool
    has_images: bool
    cleanup: ExitStack

    def close(self) -> None:
        self.gateway.metrics.abandon(self.unfinished)
        self.cleanup.close()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        delivery = (Streamed if self.stream else Whole)(send, self.encoder, self.gateway.keep_alive)
        try:
            async with asyncio.timeout(None) as timeout:
                with running(self._tick(delivery, timeout)):
                    await self._deliver(receive, delivery)
        except TimeoutError:
            logger.warning("Dropping a client that has stopped reading its reply")

    async def _deliver(self, receive: Receive, delivery: Delivery) -> None:
        with running(self._await_disconnect(receive)) as disconnect:
            # The engine may yet find an old image damaged, and that should be a 400.
            if not self.has_images:
                await delivery.begin()
            while self.unfinished and not disconnect.done():
                await self._relay(delivery)

    async def _relay(self, delivery: Delivery) -> None:
        events = await self.events.take()
        if _may_take_long(events):
            pieces, failed = await asyncio.to_thread(self._encode, events, delivery)
        else:
            pieces, failed = self._encode(events, delivery)
        if failed:
            await delivery.fail(pieces, failed.error)
        elif self.unfinished:
            await delivery.advance(pieces)
        else:
            await delivery.end(pieces)

    def _encode(
        self, events: Sequence[Event], delivery: Delivery
    ) -> tuple[list[bytes], Failed | None]:
        """The pieces to send for the events up to the first failure, and that failure."""
        frames: list[Frame] = []
        for event in events:
            self.gateway.metrics.observe(event)
            if isinstance(event, Failed):
                self.unfinished = 0
                return delivery.encode(frames, last=False), event
            frames.extend(self.encoder.add(event))
            self.unfinished -= isinstance(event, Finished)
            if not self.unfinished:
                break
        return delivery.encode(frames, last=not self.unfinished), None

    async def _await_disconnect(self, receive: Receive) -> None:
        await until_disconnect(receive)
        self.events.wake()

    async def _tick(self, delivery: Delivery, timeout: asyncio.Timeout) -> None:
        # One timer for the response is cheaper than a timeout around each token.
        while not self._is_stalled(delivery):
            await asyncio.sleep(self.gateway.keep_alive)
            self.events.wake()
        timeout.reschedule(0)

    def _is_stalled(self, delivery: Delivery) -> bool:
        return delivery.blocked and (
            self.events.backlog > MAX_BACKLOG or delivery.silence > MAX_STALL_SECONDS
        )


def _may_take_long(events: Sequence[Event]) -> bool:
    """A few tokens cost less to encode than to hand to a thread. An ending can be of any size."""
    return len(events) >= BATCH_EVENTS or any(
        isinstance(event, Finished | PromptScored) for event in events
    )
