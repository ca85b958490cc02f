"""Takes in POST requests within a joint limit on memory, and prepares them on worker threads.

To prepare a request is to parse, validate, render and tokenize it, and to compile its grammars.
A request's weight counts against the limit from its first byte until its response has ended.
Preparing takes several times that weight for a short while, so few heavy requests do it at once.
"""

import asyncio
import threading
from collections import Counter
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from ds4.allocator import return_freed_memory
from ds4.cancellation import cancellable, check_cancelled
from ds4.errors import Ds4Error
from ds4.server.http import limits
from ds4.server.http.body import parse_body
from ds4.server.http.delivery import RunningResponse, running, until_disconnect
from ds4.server.http.errors import HttpError, Problem, ShutdownError
from ds4.server.http.upload import declared_bytes, receive_body
from ds4.server.http.wire import Json
from ds4.server.leases import AwaitingModel

_TRIM_AFTER_BYTES = 2**20
"""A request of this weight leaves the allocator with freed memory that is worth giving back."""

Endpoint = Callable[[Json], Response]
"""Turns a parsed body into its response, on a worker thread. It may block, and raise Ds4Error."""


@dataclass(frozen=True)
class IntakeStatus:
    uploading: int
    waiting: int
    """For a worker thread."""
    preparing: int
    held_bytes: int
    """The weights of all open requests, those being answered included."""


@dataclass(eq=False)
class _Job:
    ended: asyncio.Future[type[Exception]]
    """Resolved with the error to raise, once nobody waits for the preparation any more."""
    stage: Literal["uploading", "waiting", "preparing", "answering"] = "uploading"
    body: bytearray = field(default_factory=bytearray)
    weight_bytes: int = 0
    prepared: asyncio.Future[Response] | None = None
    deferred: AwaitingModel | None = None
    cancelled: threading.Event = field(default_factory=threading.Event)

    def end(self, cause: type[Exception]) -> None:
        self.cancelled.set()
        if not self.ended.done():
            self.ended.set_result(cause)


class Intake:
    """For the event loop's thread only."""

    def __init__(self) -> None:
        self._jobs: set[_Job] = set()
        self._held_bytes = 0
        self.is_stopped = False
        # Each class of weight has its own threads, so a light request never waits for a heavy one.
        self._pools = {
            most_bytes: ThreadPoolExecutor(threads, thread_name_prefix="ds4-prepare")
            for most_bytes, threads in limits.PREPARED_AT_ONCE.items()
        }

    def status(self) -> IntakeStatus:
        stages = Counter(job.stage for job in self._jobs)
        counts = (stages["uploading"], stages["waiting"], stages["preparing"])
        return IntakeStatus(*counts, held_bytes=self._held_bytes)

    def stop(self) -> None:
        """Every request that is not prepared yet is answered with a ShutdownError."""
        self.is_stopped = True
        for job in self._jobs:
            job.end(ShutdownError)

    async def close(self) -> None:
        """Stops, and waits for the worker threads to end."""
        self.stop()
        for pool in self._pools.values():
            await asyncio.to_thread(pool.shutdown)

    async def serve(
        self, endpoint: Endpoint, scope: Scope, receive: Receive, send: Send, needs_body: bool
    ) -> None:
        """Answers one request. Raises Ds4Error or ClientDisconnect if it is never prepared."""
        job = _Job(asyncio.get_running_loop().create_future())
        self._jobs.add(job)
        try:
            await self._upload(job, Request(scope, receive))
            if not (job.body or needs_body):
                job.body += b"{}"
            prepare = partial(self._await_response, job, scope["path"], receive)
            response = await prepare(lambda: endpoint(parse_body(job.body)))
            if isinstance(response, AwaitingModel):
                job.prepared, job.deferred = None, response
                prepared = prepare(response.prepare, after=response.lease.ready)
                await response.deliver(prepared, scope, receive, send)
            else:
                await response(scope, receive, send)
        finally:
            job.cancelled.set()
            if job.prepared is None or job.prepared.done():
                self._release(job)
            else:  # A thread cannot be interrupted, so the weight stays charged until it returns.
                job.prepared.add_done_callback(lambda _: self._release(job))

    async def _upload(self, job: _Job, request: Request) -> None:
        # Only what has arrived is charged, so a slow upload holds little. The declared length
        # merely spares the client an upload that would be refused.
        self._check_fits(job, declared_bytes(request))
        await receive_body(request, job.body, partial(self._charge, job))

    async def _await_response(
        self,
        job: _Job,
        path: str,
        receive: Receive,
        prepare: Callable[[], Response],
        after: Future[Any] | None = None,
    ) -> Response:
        if after:
            ready = asyncio.wrap_future(after)
            ready.add_done_callback(asyncio.Future.exception)  # `prepare` reports the failure.
            await _wait_unless_ended(job, ready, receive)
        if self.is_stopped:
            raise ShutdownError
        job.stage = "waiting"
        pool = next(pool for most, pool in self._pools.items() if job.weight_bytes <= most)
        work = pool.submit(_prepare, job, prepare, path)
        job.prepared = asyncio.wrap_future(work)
        try:
            await _wait_unless_ended(job, job.prepared, receive)
        finally:
            work.cancel()  # This succeeds only while it waits for a thread.
        job.stage = "answering"
        return job.prepared.result()

    def _charge(self, job: _Job, weight_bytes: int) -> None:
        self._check_fits(job, weight_bytes)
        self._held_bytes += weight_bytes - job.weight_bytes
        job.weight_bytes = weight_bytes

    def _check_fits(self, job: _Job, weight_bytes: int) -> None:
        most = limits.MAX_HELD_BYTES
        if weight_bytes > limits.HEAVY_BYTES:
            most -= limits.KEPT_FOR_LIGHT_BYTES
        if self._held_bytes - job.weight_bytes + weight_bytes > most:
            cause = f"with this one, open requests would hold more than {most >> 20} MiB"
            raise HttpError(429, f"{cause}; try again shortly")

    def _release(self, job: _Job) -> None:
        self._jobs.remove(job)
        self._held_bytes -= job.weight_bytes
        job.body.clear()  # A cancelled job stays in its pool's queue for a while.
        prepared, job.prepared = job.prepared, None
        succeeded = prepared and not (prepared.cancelled() or prepared.exception())
        for response in (prepared.result() if prepared and succeeded else None, job.deferred):
            if isinstance(response, RunningResponse):
                response.close()
        if job.weight_bytes > _TRIM_AFTER_BYTES and not self.is_stopped:
            self._pools[max(self._pools)].submit(return_freed_memory)


async def _wait_unless_ended(job: _Job, awaited: asyncio.Future[Any], receive: Receive) -> None:
    with running(_end_on_disconnect(job, receive)):
        await asyncio.wait((awaited, job.ended), return_when=asyncio.FIRST_COMPLETED)
    if job.ended.done():
        raise job.ended.result()


def _prepare(job: _Job, prepare: Callable[[], Response], path: str) -> Response:
    job.stage = "preparing"
    try:
        with cancellable(job.cancelled):
            check_cancelled()
            return prepare()
    except Ds4Error as error:
        # Left in the future, its traceback would keep the parsed body until a full collection.
        return Problem.of(error).response(path)
    except Exception:
        raise
    except BaseException as panic:  # A panic in Rust is no Exception, so no handler would answer.
        raise RuntimeError(f"a library failed: {panic!r}") from panic


async def _end_on_disconnect(job: _Job, receive: Receive) -> None:
    await until_disconnect(receive)
    job.end(ClientDisconnect)
