"""/api/chat and /api/generate."""

from functools import partial

from starlette.responses import Response

from ds4.chat.switches import read_thinking
from ds4.server.gateway import Gateway
from ds4.server.http.wire import Json, json_response
from ds4.server.ollama.body import ChatBody, GenerateBody
from ds4.server.ollama.call_ids import CallIds
from ds4.server.ollama.encoder import GenerateEncoder, OllamaChatEncoder


def chat(gateway: Gateway, ids: CallIds, raw: Json) -> Response:
    body = ChatBody.read(raw)
    history = [message.message() for message in body.messages]
    encoder = OllamaChatEncoder(gateway.service.info.name, partial(ids.remember, history))
    if not body.messages:
        return json_response(encoder.loaded())
    return gateway.respond(encoder, body.request(read_thinking(raw), ids), stream=body.stream)


def generate(gateway: Gateway, raw: Json) -> Response:
    body = GenerateBody.read(raw)
    encoder = GenerateEncoder(gateway.service.info.name, gives_context=body.is_chat)
    if not (body.prompt or body.suffix):
        return json_response(encoder.loaded())
    return gateway.respond(encoder, body.request(read_thinking(raw)), stream=body.stream)
