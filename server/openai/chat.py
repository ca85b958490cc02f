"""/v1/chat/completions."""

from collections.abc import Iterator
from typing import ClassVar

from starlette.responses import Response

from ds4.chat.output.deltas import CallArguments, CallStart, Delta, Reasoning, Text
from ds4.chat.switches import read_thinking
from ds4.server.common.arguments import custom_input
from ds4.server.common.figures import token_logprobs
from ds4.server.gateway import Gateway
from ds4.server.http.wire import Frame, Json
from ds4.server.openai.chat_body import ChatBody
from ds4.server.openai.choices import ChoicesEncoder
from ds4.service.events import Event, Finished, Output, Scored


def chat_completions(gateway: Gateway, raw: Json) -> Response:
    body = ChatBody.read(raw)
    target = gateway.target(raw)
    encoder = ChatCompletionEncoder(target.name, body)
    return gateway.respond(target, encoder, body.request(read_thinking(raw)), stream=body.stream)


class ChatCompletionEncoder(ChoicesEncoder):
    id_prefix = "chatcmpl-"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"
    progress_piece: ClassVar[Json] = {"delta": {"content": None}}

    def __init__(self, model: str, body: ChatBody) -> None:
        super().__init__(model, body)
        self._custom = {tool.name for tool in body.tools if tool.type == "custom"}
        self._held: dict[int, tuple[int, list[str]]] = {}
        """For a choice that is calling a custom tool: the call's index, and its JSON so far."""

    def add(self, event: Event) -> Iterator[Frame]:
        """A custom tool's input is sent once it is whole, since the model writes it as JSON."""
        choice, delta = event.choice, event.delta if isinstance(event, Output) else None
        if choice in self._held:
            if isinstance(delta, CallArguments):
                self._held[choice][1].append(delta.text)
                return
            if isinstance(delta, CallStart) or isinstance(event, Finished):
                index, pieces = self._held.pop(choice)
                more = {"index": index, "custom": {"input": custom_input("".join(pieces))}}
                yield self._chunk(choice, {"delta": {"tool_calls": [more]}})
        if isinstance(delta, CallStart) and delta.name in self._custom:
            self._held[choice] = delta.index, []
        yield from super().add(event)

    def opening(self, choice: int) -> Json:
        return {"delta": {"role": "assistant", "content": ""}}

    def piece(self, delta: Delta | None) -> Json:
        match delta:
            case Text(text):
                return {"delta": {"content": text}}
            case Reasoning(text):
                return {"delta": {"reasoning_content": text}}
            case CallStart(index, call_id, name):
                return {
                    "delta": {"tool_calls": [{"index": index, **self._call(call_id, name, "")}]}
                }
            case CallArguments(index, text):
                more = {"index": index, "function": {"arguments": text}}
                return {"delta": {"tool_calls": [more]}}
            case None:
                return {"delta": {}}

    def content(self, finished: Finished) -> Json:
        whole = finished.message
        message: Json = {"role": "assistant", "content": whole.content}
        if whole.reasoning:
            message["reasoning_content"] = whole.reasoning
        if whole.tool_calls:
            message["content"] = whole.content or None
            message["tool_calls"] = [
                self._call(c.id, c.name, c.arguments) for c in whole.tool_calls
            ]
        return {"message": message}

    def logprob_entries(self, choice: int, scored: Scored) -> Json:
        return {"content": token_logprobs(scored)}

    def _call(self, call_id: str, name: str, arguments: str) -> Json:
        if name in self._custom:
            kind, details = "custom", {"input": custom_input(arguments)}
        else:
            kind, details = "function", {"arguments": arguments}
        return {"id": call_id, "type": kind, kind: {"name": name, **details}}
