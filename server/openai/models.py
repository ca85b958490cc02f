"""/v1/models: the one loaded model, under whatever name it is asked for."""

from dataclasses import asdict
from datetime import UTC, datetime

from starlette.requests import Request
from starlette.responses import Response

from ds4.server.gateway import Gateway
from ds4.server.http.wire import Json, json_response
from ds4.service.info import ModelInfo


async def list_models(gateway: Gateway, request: Request) -> Response:
    info = gateway.service.info
    names = dict.fromkeys((info.name, *info.aliases))
    data = [_describe(info, name) for name in names]
    page = {"has_more": False, "first_id": data[0]["id"], "last_id": data[-1]["id"]}
    return json_response({"object": "list", "data": data, **page})


async def get_model(gateway: Gateway, request: Request) -> Response:
    info, asked = gateway.service.info, request.path_params["id"]
    return json_response(_describe(info, asked if asked in info.aliases else info.name))


def _anthropic_fields(info: ModelInfo, name: str) -> Json:
    """Anthropic's SDK asks for the same path, and shares only `id` with OpenAI's."""
    yes, no, thinks = ({"supported": able} for able in (True, False, info.thinks))
    lacking = ("async_tools", "batch", "citations", "code_execution", "context_management")
    modes = {"adaptive": thinks, "enabled": thinks, "disabled": yes, "between_tools": no}
    return {
        "type": "model",
        "display_name": name,
        "created_at": datetime.fromtimestamp(info.created, UTC).isoformat(),
        "lifecycle": "active",
        "max_input_tokens": info.context - 1,
        "max_tokens": info.context,
        "capabilities": {
            **dict.fromkeys((*lacking, "image_input", "pdf_input"), no),
            "effort": thinks | dict.fromkeys(("low", "medium", "high", "xhigh", "max"), thinks),
            "server_tools": no | {"code_execution": no, "web_search": no},
            "structured_outputs": yes,
            "thinking": thinks | {"types": modes},
        },
    }


def _describe(info: ModelInfo, name: str) -> Json:
    return {
        "id": name,
        "object": "model",
        "created": info.created,
        "owned_by": "ds4",
        "context_length": info.context,
        "architecture": info.architecture,
        "parameters": info.parameters,
        "quantization": info.quantization,
        "weight_bytes": info.weight_bytes,
        "vocabulary": info.vocabulary,
        "thinks": info.thinks,
        "calls_tools": True,
        "kernels": info.kernels,
        "stop_tokens": [asdict(token) for token in info.stop_tokens],
        "stop_warnings": info.stop_warnings,
        **_anthropic_fields(info, name),
    }
