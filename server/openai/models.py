"""/v1/models: the one loaded model, under whatever name it is asked for."""

from dataclasses import asdict

from starlette.requests import Request
from starlette.responses import Response

from ds4.server.gateway import Gateway
from ds4.server.http.wire import Json, json_response
from ds4.service.info import ModelInfo


async def list_models(gateway: Gateway, request: Request) -> Response:
    info = gateway.service.info
    names = dict.fromkeys((info.name, *info.aliases))
    return json_response({"object": "list", "data": [_describe(info, name) for name in names]})


async def get_model(gateway: Gateway, request: Request) -> Response:
    info, asked = gateway.service.info, request.path_params["id"]
    return json_response(_describe(info, asked if asked in info.aliases else info.name))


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
    }
