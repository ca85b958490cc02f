"""/v1/messages and /v1/messages/count_tokens."""

import asyncio

from starlette.requests import Request
from starlette.responses import Response

from ds4.server.anthropic.body import MessagesBody, thinking_if_asked
from ds4.server.anthropic.encoder import MessageEncoder
from ds4.server.gateway import Gateway
from ds4.server.http.body import read_body
from ds4.server.http.wire import json_response
from ds4.service.requests import ChatRequest


async def messages(gateway: Gateway, request: Request) -> Response:
    raw, body = await read_body(request, MessagesBody.read)
    generation = body.build_generation(body.max_tokens, body.stop_sequences)
    chat_request = ChatRequest(body.chat(thinking_if_asked(raw)), generation)
    encoder = MessageEncoder(gateway.service.info.name)
    return gateway.respond(encoder, chat_request, stream=body.stream)


async def count_tokens(gateway: Gateway, request: Request) -> Response:
    raw, body = await read_body(request, MessagesBody.read)
    chat = body.chat(thinking_if_asked(raw))
    tokens = await asyncio.to_thread(gateway.service.count_tokens, chat)
    return json_response({"input_tokens": tokens})
