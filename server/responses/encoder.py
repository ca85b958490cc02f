"""The event stream as a response of output items."""

import time
from collections.abc import Callable, Iterable, Iterator
from itertools import count

from ds4.chat.output.deltas import CallStart, Delta, Reasoning, Text
from ds4.server.common.encoder import Encoder
from ds4.server.common.figures import token_logprobs
from ds4.server.http.errors import Problem
from ds4.server.http.wire import NAMED_EVENTS, Frame, Json, new_id
from ds4.server.responses.body import ResponsesBody
from ds4.server.responses.output import Answer, CustomCall, FunctionCall, OutputItem, Step, Thought
from ds4.server.responses.tools import flatten
from ds4.service.events import Event, Finished, Output, Scored

_ECHOED = {
    "instructions",
    "max_output_tokens",
    "metadata",
    "parallel_tool_calls",
    "previous_response_id",
    "store",
    "temperature",
    "top_p",
}


class ResponseEncoder(Encoder):
    framing = NAMED_EVENTS

    def __init__(
        self, model: str, body: ResponsesBody, raw: Json, remember: Callable[[Json], None]
    ) -> None:
        """`remember` gets the finished response before the client does."""
        self._response: Json = {
            "id": new_id("resp_"),
            "object": "response",
            "created_at": int(time.time()),
            "model": model,
            "status": "in_progress",
            "error": None,
            "incomplete_details": None,
            "usage": None,
            **body.model_dump(include=_ECHOED),
            "text": raw.get("text") or {"format": {"type": "text"}},
            "tool_choice": raw.get("tool_choice") or "auto",
            "tools": raw.get("tools") or [],
        }
        self._remember = remember
        self._offered = {offered.tool.name: offered for offered in flatten(body.tools)}
        self._as_summary = body.reasoning.summary != "none"
        self._sequence = count()
        self._output: list[Json] = []
        self._open: OutputItem | None = None
        self._logprobs: list[Json] = []

    def begin(self) -> Iterable[Frame]:
        return [self._snapshot("created"), self._snapshot("in_progress")]

    def add(self, event: Event) -> Iterator[Frame]:
        match event:
            case Output():
                yield from self._grow(event.delta)
            case Scored():
                self._logprobs.append(token_logprobs(event))
            case Finished():
                yield from self._finish(event)

    def keep_alive(self) -> Iterable[Frame]:
        # Codex does not count SSE comments as signs of life.
        return [self._snapshot("in_progress")]

    def fail(self, problem: Problem) -> Iterable[Frame]:
        code = problem.code or ("invalid_prompt" if problem.status < 500 else "server_error")
        self._response.update(status="failed", error={"code": code, "message": problem.message})
        return [self._snapshot("failed")]

    def whole(self) -> Json:
        return {**self._response, "output": list(self._output)}

    def _grow(self, delta: Delta) -> Iterator[Frame]:
        if isinstance(delta, CallStart):
            yield from self._start(self._call(delta))
            return
        if isinstance(delta, Text) and not isinstance(self._open, Answer):
            yield from self._start(Answer())
        elif isinstance(delta, Reasoning) and not isinstance(self._open, Thought):
            yield from self._start(Thought(as_summary=self._as_summary))
        assert self._open is not None
        logprobs, self._logprobs = self._logprobs, []
        self._open.pieces.append(delta.text)
        yield from self._steps(self._open, self._open.growth(delta.text, logprobs))

    def _call(self, start: CallStart) -> OutputItem:
        offered = self._offered.get(start.name)
        callee = {"call_id": start.id, "name": offered.name if offered else start.name}
        if offered and offered.namespace:
            callee["namespace"] = offered.namespace
        return CustomCall(callee) if offered and offered.custom else FunctionCall(callee)

    def _start(self, item: OutputItem) -> Iterator[Frame]:
        yield from self._close("completed")
        self._open = item
        empty = {"id": item.id, "status": "in_progress", **item.fields(done=False)}
        yield self._event("output_item.added", {"output_index": len(self._output), "item": empty})
        yield from self._steps(item, item.opening())

    def _close(self, status: str) -> Iterator[Frame]:
        item, self._open = self._open, None
        if item is None:
            return
        yield from self._steps(item, item.closing())
        done = {"id": item.id, "status": status, **item.fields(done=True)}
        yield self._event("output_item.done", {"output_index": len(self._output), "item": done})
        self._output.append(done)

    def _finish(self, event: Finished) -> Iterator[Frame]:
        cut = event.reason == "length"
        status = "incomplete" if cut else "completed"
        yield from self._close(status)
        usage = event.usage
        self._response.update(
            status=status,
            incomplete_details={"reason": "max_output_tokens"} if cut else None,
            usage={
                "input_tokens": usage.prompt_tokens,
                "input_tokens_details": {
                    "cached_tokens": usage.cached_tokens,
                    "cache_write_tokens": 0,
                },
                "output_tokens": usage.completion_tokens,
                "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
                "total_tokens": usage.prompt_tokens + usage.completion_tokens,
            },
        )
        self._remember(self.whole())
        yield self._snapshot(status)

    def _steps(self, item: OutputItem, steps: Iterable[Step]) -> Iterator[Frame]:
        place = {"item_id": item.id, "output_index": len(self._output)}
        for kind, fields in steps:
            yield self._event(kind, place | fields)

    def _snapshot(self, kind: str) -> Json:
        return self._event(kind, {"response": self.whole()})

    def _event(self, kind: str, fields: Json) -> Json:
        return {"type": f"response.{kind}", "sequence_number": next(self._sequence), **fields}
