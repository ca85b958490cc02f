"""/infill: a code model fills in the middle of a file."""

from collections.abc import Iterator, Sequence
from typing import Any, ClassVar

from pydantic import AliasChoices, Field
from starlette.responses import Response

from ds4.chat.conversation import Infill
from ds4.chat.output.deltas import Text
from ds4.server.common.encoder import Encoder
from ds4.server.common.figures import timings
from ds4.server.common.sampling import SamplingFields
from ds4.server.common.shapes import Many, MaxTokens, Shape, Stops
from ds4.server.gateway import Gateway
from ds4.server.http.wire import Frame, Json
from ds4.service.events import Event, Finished, Output
from ds4.service.requests import CompletionRequest


class OtherFile(Shape):
    filename: str = "file"
    text: str


class InfillBody(SamplingFields):
    unsupported: ClassVar = {
        **SamplingFields.unsupported,
        "grammar": ("",),
        "json_schema": (),
        "n_cmpl": (1,),
        "n_probs": (0,),
    }

    input_prefix: str
    input_suffix: str
    input_extra: Many[OtherFile] = Field(default_factory=list)
    prompt: str = ""
    n_predict: MaxTokens = Field(
        default=None, validation_alias=AliasChoices("n_predict", "max_tokens")
    )
    stop: Stops = Field(default_factory=list)
    stream: bool = False
    response_fields: Many[str] = Field(default_factory=list)

    def request(self) -> CompletionRequest:
        files = tuple((file.filename, file.text) for file in self.input_extra)
        gap = Infill(self.input_prefix, self.input_suffix, self.prompt, files)
        return CompletionRequest(gap, self.build_generation(self.n_predict, self.stop))


def infill(gateway: Gateway, raw: Json) -> Response:
    body = InfillBody.read(raw)
    target = gateway.target(raw)
    encoder = InfillEncoder(target.name, body.response_fields)
    return gateway.respond(target, encoder, body.request(), stream=body.stream)


class InfillEncoder(Encoder):
    def __init__(self, model: str, fields: Sequence[str]) -> None:
        """`fields` are the paths to keep, such as "timings/prompt_n". Empty keeps all."""
        self._model, self._fields = model, fields
        self._result: Json = {}

    def add(self, event: Event) -> Iterator[Frame]:
        match event:
            case Output(delta=Text(text)):
                yield {"index": 0, "content": text, "stop": False}
            case Finished():
                self._result = self._summary(event)
                yield self._chosen(self._result | {"content": ""})

    def whole(self) -> Json:
        return self._chosen(self._result)

    def _summary(self, event: Finished) -> Json:
        stopped_by = "eos" if event.stop_string is None else "word"
        return {
            "index": 0,
            "content": event.message.content,
            "stop": True,
            "model": self._model,
            "stop_type": "limit" if event.reason == "length" else stopped_by,
            "stopping_word": event.stop_string or "",
            "truncated": event.context_full,
            "tokens_evaluated": event.usage.prompt_tokens,
            "tokens_cached": event.usage.cached_tokens,
            "tokens_predicted": event.usage.completion_tokens,
            "timings": timings(event),
        }

    def _chosen(self, result: Json) -> Json:
        values = {path: _value_at(result, path) for path in self._fields} or result
        return {key: value for key, value in values.items() if value is not None}


def _value_at(value: Any, path: str) -> Any:
    for key in path.split("/"):
        value = value.get(key) if isinstance(value, dict) else None
    return value
