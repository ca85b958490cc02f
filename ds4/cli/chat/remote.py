"""Chats through a running server, over its OpenAI API."""

import json
import os
import re
import socket
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, suppress
from typing import Any

from ds4.chat.conversation import Message
from ds4.chat.output.deltas import Reasoning, Text
from ds4.cli.chat.backend import choose_model
from ds4.cli.chat.transcript import as_json
from ds4.cli.configuration import Configuration
from ds4.cli.values import user_path
from ds4.engine.request import DraftCounts
from ds4.errors import ContextOverflowError, Ds4Error
from ds4.server.address import RunningServer, ServerError, running_servers
from ds4.service.events import Event, Failed, Finished, Output, Progress, Started, Timings, Usage
from ds4.service.requests import ChatRequest, Handle

_OVERFLOW = re.compile(r"prompt is too long: (\d+) tokens > (\d+) maximum")

_REQUEST_FLAGS = {
    *("think", "max_tokens", "temperature", "top_p", "top_k", "min_p"),
    *("repetition_penalty", "presence_penalty", "frequency_penalty"),
}
"""Each is stored under the name of the request's field for it."""
_CHAT_FLAGS = {"prompt", "prompt_file", "image", "image_detail", "system", "seed", "model"}


def find_remote(configuration: Configuration) -> "RemoteBackend | None":
    """None if no server has the model, or if a flag says how to load it.

    Raises ServerError if a server is there, and none can be used.
    """
    arguments, model = configuration.arguments, configuration.model_name()
    if arguments.local or arguments.given_flags - _REQUEST_FLAGS - _CHAT_FLAGS:
        return None
    if model and os.path.isdir(user_path(model)):  # noqa: PTH112
        if "model" in arguments.given_flags:
            return None
        # The server has read the same file, and names a folder by its last part.
        model = user_path(model).name
    fields = {name: getattr(arguments, name) for name in arguments.given_flags & _REQUEST_FLAGS}
    failure = None
    for server in running_servers(arguments.api_key):
        try:
            return RemoteBackend(server, model, fields)
        except ServerError as error:
            failure = error
        except Ds4Error:
            continue
    if failure:
        raise failure
    return None


class RemoteBackend:
    def __init__(self, server: RunningServer, model: str | None, fields: dict[str, Any]) -> None:
        """`fields` go into every request. Raises Ds4Error unless the server has that model."""
        self.server, self._fields = server, fields
        self.switch(model)

    def submit(self, request: ChatRequest, emit: Callable[[Event], None]) -> Handle:
        if not self.sees and (images := request.chat.messages[-1].images):
            raise Ds4Error(f"{images[0][1].place}: {self.name} cannot see images")
        body = self._fields | {
            "model": self.name,
            "messages": list(map(as_json, request.chat.messages)),
            "seed": request.generation.sampling.seed,
            "stream": True,
            "return_progress": True,
            "stream_options": {"include_usage": True},
        }
        if request.chat.thinking.enabled is not None:
            body["think"] = request.chat.thinking.enabled
        if request.generation.max_tokens == 0:
            body["max_tokens"] = 0
        return _Stream(self.server, body, emit)

    def model_names(self) -> list[str]:
        return list(self._models())

    def switch(self, name: str | None) -> None:
        models = self._models()
        if name is None:
            name = next((id for id, model in models.items() if model["default"]), "by default")
        self.name = choose_model(name, list(models))
        self.context: int | None = models[self.name]["context_length"]
        # The server cannot tell until it has loaded the model.
        self.thinks: bool = models[self.name].get("thinks", True)
        self.sees: bool = models[self.name].get("sees", False)

    def _models(self) -> dict[str, Any]:
        listed = self.server.get("/v1/models")["data"]
        return {model["id"]: model for model in listed if model["kind"] == "chat"}


class _Stream:
    def __init__(self, server: RunningServer, body: object, emit: Callable[[Event], None]) -> None:
        self._server, self._id = server, ""
        self._connection = server.connect()
        self._socket = self._connection.sock
        # A load or a long prompt may take any time.
        self._socket.settimeout(None)
        threading.Thread(target=self._read, args=(server, body, emit), daemon=True).start()

    def close(self) -> None:
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def answer_now(self) -> None:
        control = {"id": self._id, "action": "reasoning_end"}
        with closing(self._server.connect()) as connection, self._server.explained():
            self._server.send(connection, "/v1/chat/completions/control", control)

    def _read(self, server: RunningServer, body: object, emit: Callable[[Event], None]) -> None:
        try:
            with closing(self._connection), server.explained():
                lines = server.send(self._connection, "/v1/chat/completions", body)
                for self._id, event in _events(lines):
                    emit(event)
        except Ds4Error as error:
            sizes = _OVERFLOW.search(str(error))
            emit(Failed(0, ContextOverflowError(int(sizes[1]), int(sizes[2])) if sizes else error))


def _events(lines: Iterable[bytes]) -> Iterator[tuple[str, Event]]:
    """Each comes with the id of the reply."""
    reason = None
    for line in lines:
        if not line.startswith(b"data: {"):
            continue
        chunk = json.loads(line.removeprefix(b"data: "))
        if "error" in chunk:
            raise ServerError(chunk["error"]["message"])
        id = chunk["id"]
        if progress := chunk.get("prompt_progress"):
            if progress["processed"] == progress["cache"]:
                yield id, Started(0, progress["total"], progress["cache"], "server")
            yield id, Progress(0, progress["processed"])
        for choice in chunk["choices"]:
            reason = choice["finish_reason"]
            if text := choice["delta"].get("reasoning_content"):
                yield id, Output(0, Reasoning(text))
            if text := choice["delta"].get("content"):
                yield id, Output(0, Text(text))
        if chunk.get("usage"):
            yield id, _finished(reason, chunk["usage"], chunk["timings"])
            return
    raise ConnectionError("the reply broke off")


def _finished(reason: Any, usage: dict[str, Any], timings: dict[str, Any]) -> Finished:
    """Has what the terminal reports. The text has come as Output events."""
    return Finished(
        choice=0,
        reason=reason,
        stop_string=None,
        message=Message("assistant", ""),
        usage=Usage(
            prompt_tokens=usage["prompt_tokens"],
            cached_tokens=usage["prompt_tokens_details"]["cached_tokens"],
            completion_tokens=usage["completion_tokens"],
            reasoning_tokens=usage["completion_tokens_details"]["reasoning_tokens"],
        ),
        timings=Timings(
            queue_seconds=0,
            prefill_seconds=timings["prompt_ms"] / 1000,
            decode_seconds=timings["predicted_ms"] / 1000,
        ),
        drafts=DraftCounts(),
    )
