"""The event stream as Ollama's lines."""

from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator
from datetime import UTC, datetime

from ds4.chat.conversation import Message, ToolCall
from ds4.chat.output.deltas import Reasoning, Text
from ds4.server.common.arguments import is_whole, parse_arguments
from ds4.server.common.encoder import Encoder
from ds4.server.common.figures import token_logprobs
from ds4.server.http.errors import Problem
from ds4.server.http.wire import LINES, Frame, Json, JsonArray
from ds4.service.events import Event, Finished, Output, Scored

_NOTHING = Message("assistant")


class LinesEncoder(Encoder):
    framing = LINES

    def __init__(self, model: str) -> None:
        self._model = model
        self._logprobs = JsonArray()
        self._unsent_logprobs = JsonArray()
        self._finished: Finished | None = None

    @abstractmethod
    def fields(self, message: Message) -> Json:
        """Where this route's lines hold the output."""

    def summary(self, event: Finished) -> Json:
        """What the last line has beside the output."""
        return _counts(event)

    def add(self, event: Event) -> Iterator[Frame]:
        match event:
            case Output(delta=Text(text)):
                yield self._next_line(Message("assistant", text))
            case Output(delta=Reasoning(text)):
                yield self._next_line(Message("assistant", reasoning=text))
            case Scored():
                self._unsent_logprobs.append(token_logprobs(event))
            case Finished():
                self._finished = event
                # Arguments are objects here, so calls cannot be sent in pieces.
                if calls := event.message.tool_calls:
                    yield self._next_line(Message("assistant", tool_calls=calls))
                yield self._next_line(_NOTHING) | self.summary(event)

    def keep_alive(self) -> Iterable[Frame]:
        return [self._line(_NOTHING)]

    def fail(self, problem: Problem) -> Iterable[Frame]:
        return [problem.for_ollama()]

    def whole(self) -> Json:
        assert self._finished is not None
        return self._line(self._finished.message, self._logprobs) | self.summary(self._finished)

    def empty(self, reason: str) -> Json:
        """The answer to an empty request, by which clients ask for a model to load or unload."""
        return self._line(_NOTHING) | {"done": True, "done_reason": reason}

    def _next_line(self, message: Message) -> Json:
        logprobs, self._unsent_logprobs = self._unsent_logprobs, JsonArray()
        self._logprobs.extend(logprobs)
        return self._line(message, logprobs)

    def _line(self, message: Message, logprobs: JsonArray | None = None) -> Json:
        now = datetime.now(UTC).isoformat()
        line = {"model": self._model, "created_at": now, **self.fields(message), "done": False}
        return line | {"logprobs": logprobs} if logprobs else line


class OllamaChatEncoder(LinesEncoder):
    def __init__(self, model: str, remember: Callable[[Message], None]) -> None:
        super().__init__(model)
        self._remember = remember

    def add(self, event: Event) -> Iterator[Frame]:
        if isinstance(event, Finished):
            self._remember(event.message)
        return super().add(event)

    def fields(self, message: Message) -> Json:
        fields: Json = {"role": "assistant", "content": message.content, **_thinking(message)}
        # A call cut by the limit is left out: as an object it would look ready to run.
        if calls := [call for call in message.tool_calls if is_whole(call.arguments)]:
            fields["tool_calls"] = [_call(index, call) for index, call in enumerate(calls)]
        return {"message": fields}


class GenerateEncoder(LinesEncoder):
    def __init__(self, model: str, *, gives_context: bool) -> None:
        super().__init__(model)
        self._gives_context = gives_context

    def summary(self, event: Finished) -> Json:
        context = {"context": [*event.prompt, *event.generated]} if self._gives_context else {}
        return _counts(event) | context

    def fields(self, message: Message) -> Json:
        return {"response": message.content, **_thinking(message)}


def _thinking(message: Message) -> Json:
    return {"thinking": message.reasoning} if message.reasoning else {}


def _call(index: int, call: ToolCall) -> Json:
    function = {"index": index, "name": call.name, "arguments": parse_arguments(call.arguments)}
    return {"id": call.id, "function": function}


def _counts(event: Finished) -> Json:
    usage, timings = event.usage, event.timings
    total = timings.queue_seconds + timings.prefill_seconds + timings.decode_seconds
    return {
        "done": True,
        "done_reason": "length" if event.reason == "length" else "stop",
        "total_duration": round(total * 1e9),
        "load_duration": 0,
        "prompt_eval_count": usage.prompt_tokens,
        "prompt_eval_cached_count": usage.cached_tokens,
        "prompt_eval_duration": round(timings.prefill_seconds * 1e9),
        "eval_count": usage.completion_tokens,
        "eval_duration": round(timings.decode_seconds * 1e9),
    }
