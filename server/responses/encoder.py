"""The event stream as a response of output items."""

import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import count

from ds4.chat.output.deltas import CallArguments, CallStart, Delta, Reasoning, Text
from ds4.server.common.arguments import is_whole, parse_arguments
from ds4.server.common.encoder import Encoder
from ds4.server.http.errors import Problem
from ds4.server.http.wire import NAMED_EVENTS, Frame, Json, JsonArray, new_id
from ds4.server.responses.body import ResponsesBody
from ds4.server.responses.builtin import BUILTINS
from ds4.server.responses.output import Answer, CustomCall, FunctionCall, OutputItem, Step, Thought
from ds4.server.responses.tools import Offered
from ds4.service.events import BeforeFirstToken, Event, Finished, Output, Scored

_ECHOED = {
    "instructions",
    "max_output_tokens",
    "metadata",
    "parallel_tool_calls",
    "previous_response_id",
    "store",
    "temperature",
    "top_p",
    "truncation",
}


def _without_markers(scores: list[Scored], text: str) -> list[Scored]:
    """The scores from the token in which the answer's first `text` begins."""
    for first in reversed(range(len(scores))):
        if text.encode() in b"".join(scored.token.data for scored in scores[first:]):
            return scores[first:]
    return scores


class ResponseEncoder(Encoder):
    framing = NAMED_EVENTS

    def __init__(
        self,
        model: str,
        body: ResponsesBody,
        raw: Json,
        offered: Mapping[str, Offered],
        remember: Callable[[Json], None],
    ) -> None:
        """`remember` gets the finished response before the client does."""
        self.id = new_id("resp_")
        self._response: Json = {
            "id": self.id,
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
            "tools": JsonArray(raw.get("tools") or ()),
        }
        self._remember = remember
        self._offered = offered
        self._as_summary = body.reasoning.summary != "none"
        self._sequence = count()
        self._announced = False
        self._output: list[Json] = []
        self._open: OutputItem | None = None
        self._held: tuple[CallStart, list[str]] | None = None
        """A call of a built-in tool, and its arguments so far."""
        self._scores: list[Scored] = []

    def add(self, event: Event) -> Iterator[Frame]:
        if not isinstance(event, BeforeFirstToken):
            yield from self._announce()
        match event:
            case Output():
                yield from self._grow(event.delta)
            case Scored():
                self._scores.append(event)
            case Finished():
                yield from self._finish(event)

    def keep_alive(self) -> Iterable[Frame]:
        # Codex does not count SSE comments as signs of life.
        return self._announce() or [self._snapshot("in_progress")]

    def fail(self, problem: Problem) -> Iterable[Frame]:
        code = problem.code or ("invalid_prompt" if problem.status < 500 else "server_error")
        opening = self._announce()
        self._response.update(status="failed", error={"code": code, "message": problem.message})
        return [*opening, self._snapshot("failed")]

    def whole(self) -> Json:
        return {**self._response, "output": list(self._output)}

    def _announce(self) -> list[Frame]:
        """The two events that open a stream, the first time that it is called."""
        announced, self._announced = self._announced, True
        return [] if announced else [self._snapshot("created"), self._snapshot("in_progress")]

    def _grow(self, delta: Delta) -> Iterator[Frame]:
        if self._held and isinstance(delta, CallArguments):
            self._held[1].append(delta.text)
            return
        yield from self._release_held()
        if isinstance(delta, CallStart):
            yield from self._start_call(delta)
            return
        if isinstance(delta, Text) and not isinstance(self._open, Answer):
            self._scores = _without_markers(self._scores, delta.text)
            yield from self._start(Answer())
        elif isinstance(delta, Reasoning) and not isinstance(self._open, Thought):
            yield from self._start(Thought(as_summary=self._as_summary))
        yield from self._extend(delta.text)

    def _extend(self, text: str) -> Iterator[Frame]:
        assert self._open is not None
        scores, self._scores = self._scores, []
        self._open.pieces.append(text)
        yield from self._steps(self._open, self._open.growth(text, scores))

    def _start_call(self, start: CallStart) -> Iterator[Frame]:
        offered = self._offered.get(start.name)
        callee = {"call_id": start.id, "name": offered.name if offered else start.name}
        if offered and offered.namespace:
            callee["namespace"] = offered.namespace
        if offered is None or offered.type == "function":
            yield from self._start(FunctionCall(callee))
        elif offered.type == "custom":
            yield from self._start(CustomCall(callee))
        else:
            yield from self._close("completed")
            self._held = (start, [])

    def _release_held(self) -> Iterator[Frame]:
        if self._held is None:
            return
        (start, pieces), self._held = self._held, None
        text = "".join(pieces)
        if not is_whole(text):  # The limit cut it, and half a command would look ready to run.
            return
        kind, arguments = self._offered[start.name].type, parse_arguments(text)
        search = {"type": "tool_search_call", "execution": "client", "arguments": arguments}
        if fields := BUILTINS[kind].call_fields(arguments) if kind in BUILTINS else search:
            yield from self._start(OutputItem({"call_id": start.id, **fields}))
        else:  # Only a function's item can carry arguments that do not fit.
            yield from self._start(FunctionCall({"call_id": start.id, "name": start.name}))
        yield from self._extend(text)
        yield from self._close("completed")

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
        yield from self._release_held()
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
