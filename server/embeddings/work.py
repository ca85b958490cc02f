"""A response whose body is computed on a thread, for as long as its client listens."""

import asyncio
import contextvars
from collections.abc import Callable
from concurrent.futures import Executor

from starlette.requests import ClientDisconnect
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from ds4.cancellation import AbandonedError, check_cancelled
from ds4.server.http.delivery import RunningResponse, running, until_disconnect
from ds4.server.http.errors import ShutdownError
from ds4.server.http.wire import Json, json_response


class Computed(RunningResponse):
    def __init__(self, threads: Executor, compute: Callable[[], Json]) -> None:
        """Make it in an endpoint. `compute` is then cancelled as the endpoint itself would be."""

        def run() -> Response:
            try:
                check_cancelled()
                return json_response(compute())
            except AbandonedError:
                # Only in a shutdown is a client still there to read this.
                raise ShutdownError from None

        self._result = threads.submit(contextvars.copy_context().run, run)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        result = asyncio.wrap_future(self._result)
        try:
            with running(until_disconnect(receive)) as disconnect:
                await asyncio.wait((result, disconnect), return_when=asyncio.FIRST_COMPLETED)
        finally:
            result.cancel()
        if result.cancelled():
            raise ClientDisconnect
        await result.result()(scope, receive, send)

    def close(self) -> None:
        self._result.cancel()
