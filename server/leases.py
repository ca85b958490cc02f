"""Responses that hold a model: one that has it already, and one that waits for it to load."""

import asyncio
from collections.abc import Awaitable, Callable

from starlette.requests import ClientDisconnect
from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send

from ds4.errors import Ds4Error
from ds4.server.http.delivery import Connection, Streamed, Whole
from ds4.server.http.intake import DeferredResponse, RunningResponse
from ds4.service.models.pool import Lease

Delivery = Callable[[Connection], Streamed | Whole]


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


class AwaitingModel(DeferredResponse):
    """Its headers wait for one keep-alive interval, so a quick failure still has its status."""

    def __init__(
        self,
        lease: Lease,
        answer: Callable[[], Response],
        delivery: Delivery | None,
        interval_seconds: float,
    ) -> None:
        """Without a `delivery`, nothing is sent until the answer."""
        self.ready = lease.ready
        self._lease = lease
        self._answer = answer
        self._delivery = delivery
        self._interval_seconds = interval_seconds
        self._failure: Ds4Error | None = None

    def prepare(self) -> Response:
        try:
            return self._answer()
        except Ds4Error as error:
            self._failure = error
            raise

    async def deliver(
        self, prepared: Awaitable[Response], scope: Scope, receive: Receive, send: Send
    ) -> None:
        if self._delivery is None:
            await (await prepared)(scope, receive, send)
            return
        connection = Connection(send)
        delivery = self._delivery(connection)

        async def send_rest(message: Message) -> None:
            if not (connection.started and message["type"] == "http.response.start"):
                await send(message)

        ticks = asyncio.create_task(self._keep_alive(connection, delivery))
        try:
            try:
                response = await prepared
            finally:
                ticks.cancel()
            if self._failure and connection.started:
                raise self._failure
            await response(scope, receive, send_rest)
        except Ds4Error as error:
            if not connection.started:
                raise
            await delivery.fail([], error)
        except ClientDisconnect:
            if not connection.started:
                raise

    def close(self) -> None:
        self._failure = None  # Its traceback refers back to this response.
        self._lease.release()

    async def _keep_alive(self, connection: Connection, delivery: Streamed | Whole) -> None:
        while True:
            await asyncio.sleep(self._interval_seconds)
            if not connection.started:
                await delivery.begin()
            await delivery.advance([])
