"""The routes, and what is answered when one of them raises."""

import re
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from ds4.errors import Ds4Error
from ds4.server.anthropic.routes import count_tokens, messages
from ds4.server.embeddings.routes import EncoderRoutes
from ds4.server.gateway import Gateway
from ds4.server.health import health
from ds4.server.http.access import Access
from ds4.server.http.errors import Problem
from ds4.server.http.guard import guard
from ds4.server.http.intake import Endpoint, Intake
from ds4.server.http.wire import json_response
from ds4.server.llama import inspection
from ds4.server.llama.control import control
from ds4.server.llama.infill import infill
from ds4.server.ollama import models as ollama_models
from ds4.server.ollama import routes as ollama
from ds4.server.ollama.call_ids import CallIds
from ds4.server.ollama.management import Management
from ds4.server.openai.chat import chat_completions
from ds4.server.openai.completions import completions
from ds4.server.openai.models import get_model, list_models
from ds4.server.page.routes import page_file
from ds4.server.responses import routes as responses
from ds4.server.responses.store import ResponseStore

Handler = Callable[[Request], Awaitable[Response]]

_VERSIONED = re.compile(
    "^(/v1){0,2}(?=/(chat/completions|completions|embeddings|rerank|messages|models|responses)(/|$))"
)


def create_app(gateway: Gateway, access: Access) -> ASGIApp:
    store, management = ResponseStore(), Management(gateway, access)
    encoders = EncoderRoutes(gateway)
    gets: dict[str, Handler] = {
        "/": page_file,
        "/page/{name:path}": page_file,
        "/health": partial(health, gateway, access),
        "/metrics": gateway.metrics.expose,
        "/v1/models": partial(list_models, gateway),
        "/v1/models/{id:path}": partial(get_model, gateway),
        "/v1/responses/{id}": partial(responses.retrieve, store),
        "/v1/responses/{id}/input_items": partial(responses.input_items, store),
        "/props": partial(inspection.props, gateway),
        "/api/version": ollama_models.version,
        "/api/tags": partial(ollama_models.tags, gateway),
        "/api/ps": partial(ollama_models.running, gateway),
    }
    posts: dict[str, Endpoint] = {
        "/v1/chat/completions": partial(chat_completions, gateway),
        "/v1/chat/completions/control": partial(control, gateway),
        "/v1/completions": partial(completions, gateway),
        "/v1/responses": partial(responses.create, gateway, store),
        "/v1/responses/input_tokens": partial(responses.input_tokens, gateway, store),
        "/v1/messages": partial(messages, gateway),
        "/v1/messages/count_tokens": partial(count_tokens, gateway),
        "/v1/embeddings": encoders.embeddings,
        "/v1/rerank": encoders.rerank,
        "/api/embed": encoders.ollama_embed,
        "/api/embeddings": encoders.ollama_embeddings,
        "/tokenize": partial(inspection.tokenize, gateway),
        "/detokenize": partial(inspection.detokenize, gateway),
        "/apply-template": partial(inspection.apply_template, gateway),
        "/infill": partial(infill, gateway),
        "/api/pull": management.pull,
        "/api/chat": partial(ollama.chat, gateway, CallIds()),
        "/api/generate": partial(ollama.generate, gateway),
    }
    show = _Prepared(gateway.intake, partial(ollama_models.show, gateway), needs_body=False)
    app = Starlette(
        routes=[
            *(Route(path, handler, methods=["GET"]) for path, handler in gets.items()),
            *(
                Route(path, _Prepared(gateway.intake, endpoint), methods=["POST"])
                for path, endpoint in posts.items()
            ),
            Route("/api/delete", _Prepared(gateway.intake, management.delete), methods=["DELETE"]),
            Route("/api/show", show, methods=["POST"]),
            Route("/v1/responses/{id}", partial(responses.delete, store), methods=["DELETE"]),
        ],
        exception_handlers={
            HTTPException: _no_route,
            ClientDisconnect: _gone,
            Ds4Error: _failed,
            Exception: _failed,
        },
    )
    return gateway.metrics.counting_errors(_with_one_version_prefix(guard(app, access)))


@dataclass(frozen=True)
class _Prepared:
    """A route whose endpoint takes a JSON body and runs on a worker thread."""

    intake: Intake
    endpoint: Endpoint
    needs_body: bool = True

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self.intake.serve(self.endpoint, scope, receive, send, self.needs_body)


def _with_one_version_prefix(app: ASGIApp) -> ASGIApp:
    """Clients differ in whether their base URL ends in /v1, so a path may have it 0 to 2 times."""

    async def routed(scope: Scope, receive: Receive, send: Send) -> None:
        await app({**scope, "path": _VERSIONED.sub("/v1", scope["path"])}, receive, send)

    return routed


async def _failed(request: Request, error: Exception) -> Response:
    return Problem.of(error).response(request.scope["path"])


async def _no_route(request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    path = request.scope["path"]
    problem = Problem(error.status_code, f"{error.detail}: {request.method} {path}")
    return json_response(problem.for_path(path), problem.status, error.headers)


async def _gone(request: Request, error: Exception) -> Response:
    """The client left before its request was prepared. The status is nginx's, for /metrics."""
    return Response(status_code=499)
