"""/ and /page/...: the chat page's files, under a policy that keeps it to this server."""

from hashlib import sha256
from pathlib import Path

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

FOLDER = Path(__file__).parent

# Not `mimetypes`: it follows the system's tables, and browsers refuse a module of the wrong type.
MEDIA_TYPES = {
    ".css": "text/css",
    ".html": "text/html",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
    ".txt": "text/plain",
    ".woff2": "font/woff2",
}

POLICY = (
    "default-src 'none'",
    "script-src 'self'",
    "style-src 'self'",
    "img-src 'self' data:",
    "font-src 'self'",
    "connect-src 'self'",
    "base-uri 'none'",
    "form-action 'none'",
    "frame-ancestors 'none'",
    "require-trusted-types-for 'script'",
    # The one policy gives the address of the worker that typesets formulas and colours code.
    "trusted-types typesetter",
)

HEADERS = {
    "content-security-policy": "; ".join(POLICY),
    "x-content-type-options": "nosniff",
    "x-dns-prefetch-control": "off",
    # Revalidated on each load, so that an upgrade never mixes old and new modules.
    "cache-control": "no-cache",
}

# A request can only pick from this list, so no path that it names reaches the file system.
FILES = {
    path.relative_to(FOLDER).as_posix(): path
    for path in FOLDER.rglob("*")
    if path.suffix in MEDIA_TYPES
}


async def page_file(request: Request) -> Response:
    path = FILES.get(request.path_params.get("name", "index.html"))
    if path is None:
        raise HTTPException(404)
    content = path.read_bytes()
    headers = {**HEADERS, "etag": f'"{sha256(content).hexdigest()[:32]}"'}
    if request.headers.get("if-none-match") == headers["etag"]:
        return Response(status_code=304, headers=headers)
    return Response(content, headers=headers, media_type=MEDIA_TYPES[path.suffix])
