"""The kinds of output item, each with the events that stream it."""

from abc import ABC, abstractmethod
from collections.abc import Iterator

from ds4.server.common.arguments import custom_input
from ds4.server.common.figures import token_logprobs
from ds4.server.http.wire import Json, JsonArray, new_id
from ds4.service.events import Scored

Step = tuple[str, Json]
"""An event's type without its "response." prefix, and its own fields."""


class OutputItem(ABC):
    def __init__(self, id_prefix: str) -> None:
        self.id = new_id(id_prefix)
        self.pieces: list[str] = []

    @property
    def text(self) -> str:
        return "".join(self.pieces)

    @abstractmethod
    def fields(self, *, done: bool) -> Json:
        """The item, less its id and status."""

    def opening(self) -> Iterator[Step]:
        yield from ()

    @abstractmethod
    def growth(self, text: str, scores: list[Scored]) -> Iterator[Step]: ...

    @abstractmethod
    def closing(self) -> Iterator[Step]: ...


class Answer(OutputItem):
    def __init__(self) -> None:
        super().__init__("msg_")
        self._logprobs = JsonArray()

    def fields(self, *, done: bool) -> Json:
        return {"type": "message", "role": "assistant", "content": [self._part()] if done else []}

    def opening(self) -> Iterator[Step]:
        yield "content_part.added", {"content_index": 0, "part": self._part()}

    def growth(self, text: str, scores: list[Scored]) -> Iterator[Step]:
        logprobs = JsonArray(map(token_logprobs, scores))
        self._logprobs.extend(logprobs)
        yield "output_text.delta", {"content_index": 0, "delta": text, "logprobs": logprobs}

    def closing(self) -> Iterator[Step]:
        whole = {"content_index": 0, "text": self.text, "logprobs": self._logprobs}
        yield "output_text.done", whole
        yield "content_part.done", {"content_index": 0, "part": self._part()}

    def _part(self) -> Json:
        logprobs = JsonArray()
        logprobs.extend(self._logprobs)
        return {"type": "output_text", "text": self.text, "annotations": [], "logprobs": logprobs}


class Thought(OutputItem):
    """Reasoning. Clients that ask for a summary show nothing else, so they get it as one."""

    def __init__(self, *, as_summary: bool) -> None:
        super().__init__("rs_")
        self._field = "summary" if as_summary else "content"
        self._index = {f"{self._field}_index": 0}
        self._part_type = "summary_text" if as_summary else "reasoning_text"
        self._part_event = "reasoning_summary_part" if as_summary else "content_part"
        self._text_event = "reasoning_summary_text" if as_summary else "reasoning_text"

    def fields(self, *, done: bool) -> Json:
        return {"type": "reasoning", "summary": [], self._field: [self._part()] if done else []}

    def opening(self) -> Iterator[Step]:
        yield f"{self._part_event}.added", {**self._index, "part": self._part()}

    def growth(self, text: str, scores: list[Scored]) -> Iterator[Step]:
        yield f"{self._text_event}.delta", {**self._index, "delta": text}

    def closing(self) -> Iterator[Step]:
        yield f"{self._text_event}.done", {**self._index, "text": self.text}
        yield f"{self._part_event}.done", {**self._index, "part": self._part()}

    def _part(self) -> Json:
        return {"type": self._part_type, "text": self.text}


class FunctionCall(OutputItem):
    def __init__(self, callee: Json) -> None:
        super().__init__("fc_")
        self._callee = callee

    def fields(self, *, done: bool) -> Json:
        return {"type": "function_call", **self._callee, "arguments": self.text}

    def growth(self, text: str, scores: list[Scored]) -> Iterator[Step]:
        yield "function_call_arguments.delta", {"delta": text}

    def closing(self) -> Iterator[Step]:
        yield "function_call_arguments.done", {"name": self._callee["name"], "arguments": self.text}


class BuiltinCall(OutputItem):
    """A call whose item holds the arguments as an object. It is whole before it is sent."""

    def __init__(self, fields: Json) -> None:
        super().__init__("call_")
        self._fields = fields

    def fields(self, *, done: bool) -> Json:
        return self._fields

    def growth(self, text: str, scores: list[Scored]) -> Iterator[Step]:
        yield from ()

    def closing(self) -> Iterator[Step]:
        yield from ()


class CustomCall(OutputItem):
    """The model writes {"input": ...}, and the client gets the string inside once it is whole."""

    def __init__(self, callee: Json) -> None:
        super().__init__("ctc_")
        self._callee = callee

    def fields(self, *, done: bool) -> Json:
        return {"type": "custom_tool_call", **self._callee, "input": custom_input(self.text)}

    def growth(self, text: str, scores: list[Scored]) -> Iterator[Step]:
        yield from ()

    def closing(self) -> Iterator[Step]:
        yield "custom_tool_call_input.delta", {"delta": custom_input(self.text)}
        yield "custom_tool_call_input.done", {"input": custom_input(self.text)}
