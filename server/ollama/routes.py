"""/api/chat and /api/generate."""

from functools import partial

from starlette.requests import Request
from starlette.responses import Response

from ds4.chat.switches import read_thinking
from ds4.server.gateway import Gateway
from ds4.server.http.body import read_body
from ds4.server.http.wire import json_response
from ds4.server.ollama.body import ChatBody, GenerateBody
from ds4.server.ollama.call_ids import CallIds
from ds4.server.ollama.encoder import GenerateEncoder, OllamaChatEncoder


async def chat(gateway: Gateway, ids: CallIds, request: Request) -> Response:
    raw, body = await read_body(request, ChatBody.read)
    history = [message.message() for message in body.messages]
    encoder = OllamaChatEncoder(gateway.service.info.name, partial(ids.remember, history))
    if not body.messages:
        return json_response(encoder.loaded())
    return gateway.respond(encoder, body.request(read_thinking(raw), ids), stream=body.stream)


async def generate(gateway: Gateway, request: Request) -> Response:
    raw, body = await read_body(request, GenerateBody.read)
    encoder = GenerateEncoder(gateway.service.info.name, gives_context=body.is_chat)
    if not (body.prompt or body.suffix):
        return json_response(encoder.loaded())
    return gateway.respond(encoder, body.request(read_thinking(raw)), stream=body.stream)
