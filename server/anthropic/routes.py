"""/v1/messages and /v1/messages/count_tokens."""

from starlette.responses import Response

from ds4.server.anthropic.body import MessagesBody, thinking_if_asked
from ds4.server.anthropic.encoder import MessageEncoder
from ds4.server.gateway import Gateway
from ds4.server.http.wire import Json
from ds4.service.requests import ChatRequest


def messages(gateway: Gateway, raw: Json) -> Response:
    body = MessagesBody.read(raw)
    generation = body.build_generation(body.max_tokens, body.stop_sequences)
    chat_request = ChatRequest(body.chat(thinking_if_asked(raw)), generation)
    target = gateway.target(raw)
    encoder = MessageEncoder(target.name)
    return gateway.respond(target, encoder, chat_request, stream=body.stream)


def count_tokens(gateway: Gateway, raw: Json) -> Response:
    body = MessagesBody.read(raw)
    chat = body.chat(thinking_if_asked(raw))
    return gateway.with_chat_model(
        raw, lambda service: {"input_tokens": service.count_tokens(chat)}
    )
