"""How Ollama's clients find out which models there are and what they can do."""

import asyncio
import hashlib
import math
from datetime import UTC, datetime

from starlette.requests import Request
from starlette.responses import Response

from ds4.model.library.local_model import LocalModel
from ds4.server.gateway import Gateway
from ds4.server.http.wire import Json, json_response
from ds4.service.models.registry import Listing

# Clients turn features on by Ollama's version, so this names the API level and not our release.
_API_VERSION = "0.12.11"
_NEVER = "2200-01-01T00:00:00+00:00"


async def version(request: Request) -> Response:
    return json_response({"version": _API_VERSION})


async def tags(gateway: Gateway, request: Request) -> Response:
    listings = await asyncio.to_thread(gateway.models.listings)
    return json_response({"models": [_entry(listing.model) for listing in listings]})


async def running(gateway: Gateway, request: Request) -> Response:
    on_gpu = gateway.models.status().gpu_bytes is not None
    entries = [
        _entry(listing.model)
        | {
            "expires_at": _time(listing.expires_at),
            "size_vram": listing.model.weight_bytes if on_gpu else 0,
            "context_length": listing.context,
        }
        for listing in gateway.models.resident()
        if listing.state == "loaded"
    ]
    return json_response({"models": entries})


def show(gateway: Gateway, raw: Json) -> Response:
    """It loads no model, because clients ask this of every model in the list."""
    models = gateway.models
    listing = models.listing(models.find(model_name(raw)) or models.default)
    model, info = listing.model, listing.info
    facts = {
        "general.architecture": model.architecture,
        "general.basename": model.name,
        "general.parameter_count": model.parameters,
        f"{model.architecture}.context_length": listing.context,
        f"{model.architecture}.vocab_size": info and info.vocabulary,
    }
    return json_response(
        {
            "modified_at": _time(model.modified),
            "modelfile": "",
            "parameters": f"num_ctx {listing.context}" if listing.context else "",
            "template": "",
            "details": _details(model),
            "model_info": {name: value for name, value in facts.items() if value is not None},
            "capabilities": _capabilities(gateway, listing),
        }
    )


def model_name(raw: Json) -> str:
    """Older clients call the field "name" on the routes that are about a model."""
    name = raw.get("model") or raw.get("name")
    return name if isinstance(name, str) else ""


def _capabilities(gateway: Gateway, listing: Listing) -> list[str]:
    if listing.model.kind != "chat":
        return ["embedding" if listing.model.kind == "embedding" else "rerank"]
    able = listing.info or gateway.models.loader.abilities(listing.model)
    sees = (listing.info or listing.model).sees
    optional = {"thinking": able.thinks, "insert": able.can_infill, "vision": sees}
    return ["completion", "tools", *(name for name, has in optional.items() if has)]


def _entry(model: LocalModel) -> Json:
    return {
        "name": model.name,
        "model": model.name,
        "modified_at": _time(model.modified),
        "size": model.weight_bytes,
        # Clients use the digest only as a stable key, so the name's hash is enough.
        "digest": hashlib.sha256(model.name.encode(errors="replace")).hexdigest(),
        "details": _details(model),
    }


def _details(model: LocalModel) -> Json:
    millions = model.parameters / 1e6
    size = f"{millions / 1000:.1f}B" if millions >= 1000 else f"{millions:.1f}M"
    return {
        "parent_model": "",
        "format": "safetensors",
        "family": model.architecture,
        "families": [model.architecture],
        "parameter_size": size if millions else "",
        "quantization_level": model.quantization or "",
    }


def _time(seconds: float) -> str:
    return _NEVER if math.isinf(seconds) else datetime.fromtimestamp(seconds, UTC).isoformat()
