"""How Ollama's clients find out which model there is and what it can do."""

import hashlib
from datetime import UTC, datetime

from starlette.requests import Request
from starlette.responses import Response

from ds4.server.gateway import Gateway
from ds4.server.http.wire import Json, json_response
from ds4.service.info import ModelInfo

# Clients turn features on by Ollama's version, so this names the API level and not our release.
_API_VERSION = "0.12.11"
_NEVER = "2200-01-01T00:00:00+00:00"


async def version(request: Request) -> Response:
    return json_response({"version": _API_VERSION})


async def tags(gateway: Gateway, request: Request) -> Response:
    return json_response({"models": [_entry(gateway.service.info)]})


async def running(gateway: Gateway, request: Request) -> Response:
    info = gateway.service.info
    on_gpu = gateway.service.status().gpu_bytes is not None
    loaded = {
        "expires_at": _NEVER,
        "size_vram": info.weight_bytes if on_gpu else 0,
        "context_length": info.context,
    }
    return json_response({"models": [_entry(info) | loaded]})


async def show(gateway: Gateway, request: Request) -> Response:
    info = gateway.service.info
    abilities = {
        "completion": True,
        "tools": True,
        "thinking": info.thinks,
        "insert": gateway.service.chat_format.can_infill,
    }
    return json_response(
        {
            "modified_at": _loaded_at(info),
            "modelfile": "",
            "parameters": f"num_ctx {info.context}",
            "template": "",
            "details": _details(info),
            "model_info": {
                "general.architecture": info.architecture,
                "general.basename": info.name,
                "general.parameter_count": info.parameters,
                f"{info.architecture}.context_length": info.context,
                f"{info.architecture}.vocab_size": info.vocabulary,
            },
            "capabilities": [name for name, able in abilities.items() if able],
        }
    )


def _entry(info: ModelInfo) -> Json:
    return {
        "name": info.name,
        "model": info.name,
        "modified_at": _loaded_at(info),
        "size": info.weight_bytes,
        # Clients use the digest only as a stable key, so the name's hash is enough.
        "digest": hashlib.sha256(info.name.encode(errors="replace")).hexdigest(),
        "details": _details(info),
    }


def _details(info: ModelInfo) -> Json:
    millions = info.parameters / 1e6
    return {
        "parent_model": "",
        "format": "safetensors",
        "family": info.architecture,
        "families": [info.architecture],
        "parameter_size": f"{millions / 1000:.1f}B" if millions >= 1000 else f"{millions:.1f}M",
        "quantization_level": info.quantization or "",
    }


def _loaded_at(info: ModelInfo) -> str:
    return datetime.fromtimestamp(info.created, UTC).isoformat()
