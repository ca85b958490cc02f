"""Turns callers away before their requests are read."""

from collections.abc import Callable
from functools import partial

from starlette.middleware.cors import CORSMiddleware
from starlette.requests import HTTPConnection
from starlette.types import ASGIApp, Receive, Scope, Send

from ds4.server.http.access import Access
from ds4.server.http.errors import Problem

Check = Callable[[HTTPConnection], Problem | None]


def guard(app: ASGIApp, access: Access) -> ASGIApp:
    # CORS lies between the checks: a preflight carries no key, and a page must be able to read
    # its 401. Every origin that gets as far as CORS is an allowed one.
    shared = CORSMiddleware(
        _checked(app, partial(_check_key, access)),
        allow_origin_regex=".*",
        allow_methods=("GET", "HEAD", "POST", "DELETE"),
        allow_headers=("*",),
        allow_private_network=True,
        expose_headers=("Retry-After",),
    )
    return _checked(shared, partial(_check_site, access))


def _checked(app: ASGIApp, check: Check) -> ASGIApp:
    async def checked(scope: Scope, receive: Receive, send: Send) -> None:
        problem = check(HTTPConnection(scope))
        answer = app if problem is None else problem.response(scope["path"])
        await answer(scope, receive, send)

    return checked


def _check_site(access: Access, request: HTTPConnection) -> Problem | None:
    host, origin = request.headers.get("host", ""), request.headers.get("origin")
    if host and not access.accepts_host(host, request.scope["server"][0]):
        advice = "start the server with --cors and an origin of that name"
        return Problem(403, f"the host {host!r} is not allowed; to allow it, {advice}")
    if origin is not None and not access.accepts_origin(origin, host):
        advice = "start the server with --cors and that origin"
        return Problem(403, f"the origin {origin!r} is not allowed; to allow it, {advice}")
    return None


def _check_key(access: Access, request: HTTPConnection) -> Problem | None:
    path = request.scope["path"]
    if path in ("/", "/health") or path.startswith("/page/") or access.accepts_key(request.headers):
        return None
    advice = "send it as 'Authorization: Bearer KEY' or 'x-api-key: KEY'"
    return Problem(401, f"the API key is missing or wrong; {advice}", code="invalid_api_key")
