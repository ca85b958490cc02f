"""/v1/models: the local models, the default first."""

import asyncio
from dataclasses import asdict
from datetime import UTC, datetime

from starlette.requests import Request
from starlette.responses import Response

from ds4.server.gateway import Gateway
from ds4.server.http.wire import Json, json_response
from ds4.service.info import ModelInfo
from ds4.service.models.registry import Listing


async def list_models(gateway: Gateway, request: Request) -> Response:
    data = [
        _describe(listing, name)
        for listing in await asyncio.to_thread(gateway.models.listings)
        for name in dict.fromkeys((listing.model.name, *listing.model.aliases))
    ]
    page = {"has_more": False, "first_id": data[0]["id"], "last_id": data[-1]["id"]}
    return json_response({"object": "list", "data": data, **page})


async def get_model(gateway: Gateway, request: Request) -> Response:
    models, asked = gateway.models, request.path_params["id"]
    model = await asyncio.to_thread(models.find, asked) or models.default
    name = asked if asked in model.aliases else model.name
    return json_response(_describe(models.listing(model), name))


def _describe(listing: Listing, name: str) -> Json:
    """Anthropic's SDK asks for the same path, and shares only `id` with OpenAI's."""
    model, context = listing.model, listing.context
    return {
        "id": name,
        "object": "model",
        "created": int(model.modified),
        "owned_by": "ds4",
        "kind": model.kind,
        "state": listing.state,
        "default": listing.is_default,
        "context_length": context,
        "architecture": model.architecture,
        "parameters": model.parameters or None,
        "quantization": model.quantization,
        "weight_bytes": model.weight_bytes,
        "calls_tools": model.kind == "chat",
        "sees": (listing.info or model).sees,
        "type": "model",
        "display_name": name,
        "created_at": datetime.fromtimestamp(int(model.modified), UTC).isoformat(),
        "lifecycle": "active",
        "max_input_tokens": context and context - (model.kind == "chat"),
        "max_tokens": context,
        **(_found_at_load(listing.info) if listing.info else {"capabilities": None}),
    }


def _found_at_load(info: ModelInfo) -> Json:
    yes, no, thinks = ({"supported": able} for able in (True, False, info.thinks))
    lacking = ("async_tools", "batch", "citations", "code_execution", "context_management")
    modes = {"adaptive": thinks, "enabled": thinks, "disabled": yes, "between_tools": no}
    return {
        "vocabulary": info.vocabulary,
        "thinks": info.thinks,
        "kernels": info.kernels,
        "stop_tokens": [asdict(token) for token in info.stop_tokens],
        "stop_warnings": info.stop_warnings,
        "capabilities": {
            **dict.fromkeys((*lacking, "pdf_input"), no),
            "image_input": yes if info.sees else no,
            "effort": thinks | dict.fromkeys(("low", "medium", "high", "xhigh", "max"), thinks),
            "server_tools": no | {"code_execution": no, "web_search": no},
            "structured_outputs": yes,
            "thinking": thinks | {"types": modes},
        },
    }
