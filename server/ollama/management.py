"""/api/pull and /api/delete, which change the disk only with --allow-model-management."""

import asyncio
import hashlib
import logging
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Self

from pydantic import model_validator
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from ds4.cancellation import AbandonedError
from ds4.errors import Ds4Error
from ds4.server.common.shapes import Shape
from ds4.server.gateway import Gateway
from ds4.server.http.access import Access
from ds4.server.http.body import invalid
from ds4.server.http.delivery import Connection, RunningResponse, running, until_disconnect
from ds4.server.http.errors import HttpError, Problem, ShutdownError
from ds4.server.http.wire import LINES, Json, json_response

logger = logging.getLogger(__name__)

_SUCCESS = {"status": "success"}
_PROGRESS_SECONDS = 0.2
_OR_ALLOW = "or start the server with --allow-model-management"


class ManagementBody(Shape):
    model: str = ""
    name: str = ""
    """What older clients call `model`."""
    stream: bool = True

    @model_validator(mode="after")
    def _names_a_model(self) -> Self:
        if not (self.model or self.name):
            raise invalid("model", "it is required")
        return self


class Management:
    def __init__(self, gateway: Gateway, access: Access) -> None:
        self._gateway = gateway
        self._is_allowed = access.manages_models
        self._downloads = ThreadPoolExecutor(1, thread_name_prefix="ds4-pull")

    def pull(self, raw: Json) -> Response:
        body = ManagementBody.read(raw)
        name = body.model or body.name
        model = self._gateway.models.find(name)
        # Clients pull a model to make sure of it, and only the hub's copies can be updated.
        if model and not (self._is_allowed and model.origin == "hub"):
            media_type = LINES.media_type if body.stream else "application/json"
            return Response(b"".join(LINES.pieces([_SUCCESS])), media_type=media_type)
        if not self._is_allowed:
            raise HttpError(
                403, f"the model is not on this machine; get it with `ds4 pull`, {_OR_ALLOW}"
            )
        return _Pull(self._gateway, self._downloads, name, body.stream)

    def delete(self, raw: Json) -> Response:
        body, models = ManagementBody.read(raw), self._gateway.models
        if not self._is_allowed:
            raise HttpError(403, f"remove the model with `ds4 rm`, {_OR_ALLOW}")
        if (model := models.find(name := body.model or body.name)) is None:
            raise HttpError(404, f"there is no local model named {name[:200]!r}")
        models.remove(model)
        return Response()


class _Pull(RunningResponse):
    """The download stops when its client leaves or the server stops, and the next pull resumes."""

    def __init__(
        self, gateway: Gateway, downloads: ThreadPoolExecutor, name: str, stream: bool
    ) -> None:
        self._gateway = gateway
        self._stream = stream
        self._digest = "sha256:" + hashlib.sha256(name.encode(errors="replace")).hexdigest()
        self._progress: Json = {"status": "pulling manifest"}
        self._closed = threading.Event()
        self._done: Future[None] = downloads.submit(gateway.models.loader.pull, name, self._note)

    def close(self) -> None:
        self._closed.set()
        self._done.cancel()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        connection = Connection(send)
        with running(until_disconnect(receive)) as left:
            if self._stream:
                await connection.start(LINES.media_type)
            while not (self._done.done() or left.done() or self._gateway.intake.is_stopped):
                if self._stream:
                    await connection.write(LINES.pieces([self._progress]))
                await asyncio.sleep(_PROGRESS_SECONDS)
        error = self._done.exception() if self._done.done() else ShutdownError()
        if error and not isinstance(error, Ds4Error):
            logger.error("A download failed", exc_info=error)
        problem = Problem.of(error) if isinstance(error, Exception) else None
        last = problem.for_ollama() if problem else _SUCCESS
        if self._stream:
            await connection.write(LINES.pieces([self._progress, last]), last=True)
        else:
            await json_response(last, problem.status if problem else 200)(scope, receive, send)

    def _note(self, status: str, done_bytes: int, total_bytes: int) -> None:
        if self._closed.is_set():
            raise AbandonedError("the client left before the download ended")
        # Clients draw one bar for each digest, and the counts are of the whole model.
        counts = {"digest": self._digest, "total": total_bytes, "completed": done_bytes}
        self._progress = {"status": status} | (counts if total_bytes else {})
