"""/health: whether the engine makes progress, and what it holds."""

from dataclasses import asdict

from starlette.requests import Request
from starlette.responses import Response

from ds4.server.gateway import Gateway
from ds4.server.http.access import Access
from ds4.server.http.wire import json_response


async def health(gateway: Gateway, access: Access, request: Request) -> Response:
    status = gateway.models.status()
    body = {
        "status": "ok" if status.healthy else "unhealthy",
        "model": gateway.models.default.name,
        "models": {each.model.name: each.state for each in gateway.models.resident()},
        "stalled_seconds": status.stalled_seconds,
        "requests": {"running": status.running, "waiting": status.waiting},
        "intake": asdict(gateway.intake.status()),
        "memory": {
            "budget_bytes": status.budget_bytes,
            "weight_bytes": status.weight_bytes,
            "live_bytes": status.live_bytes,
            "checkpoint_bytes": status.checkpoint_bytes,
            "gpu_bytes": status.gpu_bytes,
        },
        "cache": {
            "checkpoints": status.checkpoints,
            "disk_bytes": status.disk_bytes,
            "rebuilds_queued": status.rebuilds_queued,
        },
        "tokens": {
            "forwarded": status.forwarded_tokens,
            "rebuilt": status.rebuilt_tokens,
            "rebuilt_used": status.rebuilt_tokens_used,
            "rebuilt_wasted": status.rebuilt_tokens_wasted,
        },
    }
    shown = body if access.accepts_key(request.headers) else {"status": body["status"]}
    return json_response(shown, 200 if status.healthy else 503)
