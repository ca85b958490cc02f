"""The kinds of output item, each with the events that stream it."""

from collections.abc import Iterable, Iterator

from ds4.server.common.arguments import custom_input
from ds4.server.common.figures import token_logprobs
from ds4.server.http.wire import Json, JsonArray, new_id
from ds4.service.events import Scored

Step = tuple[str, Json]
"""An event's type without its "response." prefix, and its own fields."""


class OutputItem:
    """An item that is whole before it is sent, as a built-in tool's call is. Subclasses grow."""

    id_prefix = "call_"

    def __init__(self, known: Json) -> None:
        """`known` has the fields that do not depend on its text."""
        self.id = new_id(self.id_prefix)
        self.pieces: list[str] = []
        self._known = known

    @property
    def text(self) -> str:
        return "".join(self.pieces)

    def fields(self, *, done: bool) -> Json:
        """The item, less its id and status."""
        return self._known

    def opening(self) -> Iterable[Step]:
        return ()

    def growth(self, text: str, scores: list[Scored]) -> Iterable[Step]:
        return ()

    def closing(self) -> Iterable[Step]:
        return ()


class Answer(OutputItem):
    id_prefix = "msg_"

    def __init__(self) -> None:
        super().__init__({"type": "message", "role": "assistant"})
        self._logprobs = JsonArray()

    def fields(self, *, done: bool) -> Json:
        return {**self._known, "content": [self._part()] if done else []}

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

    id_prefix = "rs_"

    def __init__(self, *, as_summary: bool) -> None:
        super().__init__({"type": "reasoning", "summary": []})
        self._field = "summary" if as_summary else "content"
        self._index = {f"{self._field}_index": 0}
        self._part_type = "summary_text" if as_summary else "reasoning_text"
        self._part_event = "reasoning_summary_part" if as_summary else "content_part"
        self._text_event = "reasoning_summary_text" if as_summary else "reasoning_text"

    def fields(self, *, done: bool) -> Json:
        return {**self._known, self._field: [self._part()] if done else []}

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
    id_prefix = "fc_"

    def fields(self, *, done: bool) -> Json:
        return {"type": "function_call", **self._known, "arguments": self.text}

    def growth(self, text: str, scores: list[Scored]) -> Iterator[Step]:
        yield "function_call_arguments.delta", {"delta": text}

    def closing(self) -> Iterator[Step]:
        yield "function_call_arguments.done", {"name": self._known["name"], "arguments": self.text}


class CustomCall(OutputItem):
    """The model writes {"input": ...}, and the client gets the string inside once it is whole."""

    id_prefix = "ctc_"

    def fields(self, *, done: bool) -> Json:
        return {"type": "custom_tool_call", **self._known, "input": custom_input(self.text)}

    def closing(self) -> Iterator[Step]:
        yield "custom_tool_call_input.delta", {"delta": custom_input(self.text)}
        yield "custom_tool_call_input.done", {"input": custom_input(self.text)}
