"""The event stream as a message of content blocks."""

from collections.abc import Iterable, Iterator

from ds4.chat.output.deltas import CallArguments, CallStart, Delta, Reasoning, Text
from ds4.server.common.arguments import parse_arguments
from ds4.server.common.encoder import Encoder
from ds4.server.http.errors import Problem
from ds4.server.http.wire import NAMED_EVENTS, Frame, Json, new_id
from ds4.service.events import BeforeFirstToken, Event, Finished, Output, Started

_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
# Reasoning comes back as plain text, so there is nothing to verify. Clients still drop
# thinking blocks that have no signature.
_SIGNATURE = "unsigned"


class MessageEncoder(Encoder):
    framing = NAMED_EVENTS

    def __init__(self, model: str) -> None:
        self.id = new_id("msg_")
        self._message: Json = {
            "id": self.id,
            "type": "message",
            "role": "assistant",
            "model": model,
            "stop_reason": None,
            "stop_sequence": None,
        }
        self._blocks: list[Json] = []
        self._open: Json | None = None
        self._pieces: list[str] = []
        self._unsent_start: list[Frame] = []

    def add(self, event: Event) -> Iterator[Frame]:
        if not isinstance(event, BeforeFirstToken):
            yield from self._unsent_start
            self._unsent_start = []
        match event:
            case Output():
                yield from self._output(event.delta)
            case Started():
                usage = _usage(event.prompt_tokens, event.cached_tokens, 0)
                message = {**self._message, "content": [], "usage": usage}
                self._unsent_start = [{"type": "message_start", "message": message}]
            case Finished():
                yield from self._close()
                yield self._finish(event)
                yield {"type": "message_stop"}

    def keep_alive(self) -> Iterable[Frame]:
        return [{"type": "ping"}]

    def fail(self, problem: Problem) -> Iterable[Frame]:
        return [problem.for_anthropic()]

    def whole(self) -> Json:
        return {**self._message, "content": self._blocks}

    def _output(self, delta: Delta) -> Iterator[Frame]:
        kind = self._open and self._open["type"]
        match delta:
            case Text(text):
                if kind != "text":
                    yield from self._start({"type": "text", "text": ""})
                yield self._delta({"type": "text_delta", "text": text})
            case Reasoning(text):
                if kind != "thinking":
                    yield from self._start({"type": "thinking", "thinking": "", "signature": ""})
                yield self._delta({"type": "thinking_delta", "thinking": text})
            case CallArguments(_, text):
                yield self._delta({"type": "input_json_delta", "partial_json": text})
            case CallStart(_, call_id, name):
                block = {"type": "tool_use", "id": call_id, "name": name, "input": {}}
                yield from self._start(block)
                return
        self._pieces.append(text)

    def _start(self, block: Json) -> Iterator[Frame]:
        yield from self._close()
        self._open = block
        yield {"type": "content_block_start", "index": len(self._blocks), "content_block": block}

    def _delta(self, delta: Json) -> Json:
        return {"type": "content_block_delta", "index": len(self._blocks), "delta": delta}

    def _close(self) -> Iterator[Frame]:
        if self._open is None:
            return
        text = "".join(self._pieces)
        filled: Json
        match self._open["type"]:
            case "thinking":
                yield self._delta({"type": "signature_delta", "signature": _SIGNATURE})
                filled = {"thinking": text, "signature": _SIGNATURE}
            case "tool_use":
                filled = {"input": parse_arguments(text)}
            case _:
                filled = {"text": text}
        yield {"type": "content_block_stop", "index": len(self._blocks)}
        self._blocks.append(self._open | filled)
        self._open, self._pieces = None, []

    def _finish(self, event: Finished) -> Json:
        by_string = event.reason == "stop" and event.stop_string is not None
        reason = (
            "model_context_window_exceeded" if event.context_full else _STOP_REASONS[event.reason]
        )
        stop = {
            "stop_reason": "stop_sequence" if by_string else reason,
            "stop_sequence": event.stop_string if by_string else None,
        }
        counts = event.usage
        usage = _usage(counts.prompt_tokens, counts.cached_tokens, counts.completion_tokens)
        usage["output_tokens_details"] = {"thinking_tokens": counts.reasoning_tokens}
        self._message.update(stop, usage=usage)
        return {"type": "message_delta", "delta": stop, "usage": usage}


def _usage(prompt: int, cached: int, output: int) -> Json:
    # Unlike OpenAI's, these counts do not overlap: clients add them up.
    return {
        "input_tokens": prompt - cached,
        "cache_read_input_tokens": cached,
        "cache_creation_input_tokens": 0,
        "output_tokens": output,
    }
