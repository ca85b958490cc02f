"""/tokenize, /detokenize, /apply-template and /props, none of which runs the model."""

import asyncio
from functools import cache
from importlib.metadata import version
from typing import Annotated

from pydantic import AliasChoices, Field
from starlette.requests import Request
from starlette.responses import Response

from ds4.chat.switches import read_thinking
from ds4.server.common.shapes import Many, Shape, expecting
from ds4.server.gateway import Gateway
from ds4.server.http.body import invalid
from ds4.server.http.limits import MAX_BODY_BYTES, MAX_VALUES
from ds4.server.http.wire import Json, encode, json_response
from ds4.server.openai.chat_body import ChatBody
from ds4.service.service import Service


class TokenizeBody(Shape):
    # vLLM has the same route, and calls the text "prompt".
    content: str = Field(default="", validation_alias=AliasChoices("content", "prompt"))
    add_special: bool = False
    parse_special: bool = True
    with_pieces: bool = False


class DetokenizeBody(Shape):
    tokens: Annotated[Many[int], expecting("a list of token ids")] = Field(default_factory=list)


def tokenize(gateway: Gateway, raw: Json) -> Response:
    body = TokenizeBody.read(raw)
    return gateway.with_model(gateway.target(raw), lambda service: _tokenize(service, body))


def _tokenize(service: Service, body: TokenizeBody) -> Response:
    chats = service.chat_format
    ids = chats.tokenize(
        body.content, add_special=body.add_special, parse_special=body.parse_special
    )
    if len(ids) > MAX_VALUES:
        raise invalid("content", f"it has more than {MAX_VALUES} tokens")
    # Each distinct entry is encoded once. One call for the whole list would stop other threads.
    entry = cache(
        lambda id: encode(
            {"id": id, "piece": _piece(chats.token_bytes(id))} if body.with_pieces else id
        )
    )
    data = bytearray(b'{"tokens":[')
    for id in ids:
        data += entry(id) + b","
    return Response(bytes(data.removesuffix(b",") + b"]}"), media_type="application/json")


def _piece(data: bytes) -> str | list[int]:
    try:
        return data.decode()
    except UnicodeDecodeError:
        return list(data)


def detokenize(gateway: Gateway, raw: Json) -> Response:
    tokens = DetokenizeBody.read(raw).tokens
    return gateway.with_chat_model(raw, lambda service: {"content": _spell(service, tokens)})


def _spell(service: Service, tokens: list[int]) -> str:
    chats = service.chat_format
    prompt = chats.token_prompt(tokens, "tokens")
    if sum(len(chats.token_bytes(id)) for id in tokens) > MAX_BODY_BYTES:
        raise invalid("tokens", f"they spell more than {MAX_BODY_BYTES >> 20} MiB of text")
    return prompt.text


def apply_template(gateway: Gateway, raw: Json) -> Response:
    body = ChatBody.read(raw)
    chat = body.request(read_thinking(raw)).chat
    return gateway.with_chat_model(raw, lambda service: {"prompt": service.prompt_text(chat)})


async def props(gateway: Gateway, request: Request) -> Response:
    """Clients poll it, so it loads no model. Of one that is not loaded it says little."""
    model = await asyncio.to_thread(gateway.models.resolve, request.query_params.get("model", ""))
    listing = gateway.models.listing(model)
    always = {
        "default_generation_settings": {"n_ctx": listing.context},
        "model_alias": model.name,
        "model_path": model.name,
        "build_info": f"ds4 {version('ds4')}",
        "is_sleeping": listing.state != "loaded",
    }
    if not isinstance(service := listing.loaded, Service):
        return json_response(always)
    info, chats, defaults = service.info, service.chat_format, service.default_generation()
    sampling, limit = defaults.sampling, defaults.max_tokens or -1
    params = {
        "n_predict": limit,
        "max_tokens": limit,
        "temperature": 1.0 if sampling.temperature is None else sampling.temperature,
        "top_k": sampling.top_k or 0,
        "top_p": 1.0 if sampling.top_p is None else sampling.top_p,
        "min_p": sampling.min_p or 0.0,
        "repeat_penalty": sampling.repetition_penalty or 1.0,
        "presence_penalty": sampling.presence_penalty or 0.0,
        "frequency_penalty": sampling.frequency_penalty or 0.0,
    }
    return json_response(
        {
            **always,
            "default_generation_settings": {"n_ctx": info.context, "params": params},
            "total_slots": info.max_batch,
            "modalities": {"vision": info.sees, "audio": False},
            "chat_template": chats.template.source,
            "chat_template_caps": {
                "supports_system_role": True,
                "supports_tools": True,
                "supports_tool_calls": True,
                "supports_parallel_tool_calls": chats.capabilities.tools.parallel,
            },
            "bos_token": chats.named_tokens.get("bos_token", ""),
            "eos_token": chats.named_tokens.get("eos_token", ""),
        }
    )
