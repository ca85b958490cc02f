"""Responses that hold a model: one that has it already, and one that waits for it to load."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

from starlette.requests import ClientDisconnect
from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send

from ds4.errors import Ds4Error
from ds4.server.http.delivery import Delivery, RunningResponse, running
from ds4.service.models.pool import Lease


class Leased(RunningResponse):
    def __init__(self, lease: Lease, response: Response) -> None:
        self._lease = lease
        self._response = response

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._response(scope, receive, send)

    def close(self) -> None:
        try:
            if isinstance(self._response, RunningResponse):
                self._response.close()
        finally:
            self._lease.release()


@dataclass
class AwaitingModel(RunningResponse):
    """The rest of its preparation waits for the model, and holds no thread meanwhile.

    Its headers wait for one keep-alive interval, so a quick failure still has its status.
    """

    lease: Lease
    answer: Callable[[Any], Response]
    """Takes the loaded model."""
    delivery: Callable[[Send], Delivery] | None
    """Without one, nothing is sent until the answer."""
    interval_seconds: float
    _failure: Ds4Error | None = None

    def prepare(self) -> Response:
        """Called on a worker thread once the lease is ready, as an endpoint is."""
        try:
            return self.answer(self.lease.ready.result())
        except Ds4Error as error:
            self._failure = error
            raise

    async def deliver(
        self, prepared: Awaitable[Response], scope: Scope, receive: Receive, send: Send
    ) -> None:
        """Awaits the result of `prepare`, and sends it."""
        if self.delivery is None:
            await (await prepared)(scope, receive, send)
            return
        delivery = self.delivery(send)

        async def send_rest(message: Message) -> None:
            if not (delivery.started and message["type"] == "http.response.start"):
                await send(message)

        try:
            with running(self._keep_alive(delivery)):
                response = await prepared
            if self._failure and delivery.started:
                raise self._failure
            await response(scope, receive, send_rest)
        except Ds4Error as error:
            if not delivery.started:
                raise
            await delivery.fail([], error)
        except ClientDisconnect:
            if not delivery.started:
                raise

    def close(self) -> None:
        self._failure = None  # Its traceback refers back to this response.
        self.lease.release()

    async def _keep_alive(self, delivery: Delivery) -> None:
        while True:
            await asyncio.sleep(self.interval_seconds)
            await delivery.begin()
            await delivery.advance([])
