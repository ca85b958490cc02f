"""/api/chat and /api/generate."""

from functools import partial

from starlette.responses import Response

from ds4.chat.switches import read_thinking
from ds4.server.gateway import Gateway, Target
from ds4.server.http.wire import Json, json_response
from ds4.server.ollama.body import ChatBody, GenerateBody
from ds4.server.ollama.call_ids import CallIds
from ds4.server.ollama.encoder import GenerateEncoder, LinesEncoder, OllamaChatEncoder


def chat(gateway: Gateway, ids: CallIds, raw: Json) -> Response:
    body = ChatBody.read(raw)
    target = gateway.target(raw, "chat" if body.messages else None)
    encoder = OllamaChatEncoder(target.name, partial(ids.remember, body.history()))
    if not body.messages:
        return _load_or_unload(gateway, target, encoder)
    return gateway.respond(
        target, encoder, body.request(read_thinking(raw), ids), stream=body.stream
    )


def generate(gateway: Gateway, raw: Json) -> Response:
    body = GenerateBody.read(raw)
    asks = bool(body.prompt or body.suffix or body.images)
    target = gateway.target(raw, "chat" if asks else None)
    encoder = GenerateEncoder(target.name, gives_context=body.is_chat)
    if not asks:
        return _load_or_unload(gateway, target, encoder)
    return gateway.respond(target, encoder, body.request(read_thinking(raw)), stream=body.stream)


def _load_or_unload(gateway: Gateway, target: Target, encoder: LinesEncoder) -> Response:
    """What an empty request asks for."""
    if target.keep_seconds == 0:
        gateway.models.expire(target.model)
        return json_response(encoder.empty("unload"))
    return gateway.with_model(target, lambda _: json_response(encoder.empty("load")))
