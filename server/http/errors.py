"""Errors in the shape that each API's clients expect."""

from dataclasses import dataclass, replace
from typing import Self

from starlette.responses import Response

from ds4.errors import ContextOverflowError, Ds4Error, RequestError
from ds4.server.http.wire import Json, json_response

_ANTHROPIC_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    408: "timeout_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}
_CODES = {413: "request_too_large", 429: "rate_limit_exceeded"}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "2"}}
# The service names fields as chat completions do.
_RESPONSES_FIELDS: dict[str | None, str] = {"messages": "input", "response_format": "text.format"}


class HttpError(Ds4Error):
    """A refusal by the server itself, and not by the model's service."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


class ShutdownError(HttpError):
    def __init__(self) -> None:
        super().__init__(503, "the server is shutting down")


@dataclass(frozen=True)
class Problem:
    status: int
    message: str
    field: str | None = None
    code: str | None = None

    @classmethod
    def of(cls, error: Exception) -> Self:
        match error:
            case ContextOverflowError():
                return cls(400, str(error), error.field, "context_length_exceeded")
            case RequestError():
                return cls(400, str(error), error.field)
            case HttpError():
                return cls(error.status, str(error), code=_CODES.get(error.status))
            case Ds4Error():
                return cls(500, str(error))
        return cls(500, f"internal error ({type(error).__name__}); see the server's log")

    def response(self, path: str) -> Response:
        return json_response(self.for_path(path), self.status, _HEADERS.get(self.status))

    def for_path(self, path: str) -> Json:
        if path.startswith("/v1/messages"):
            return self.for_anthropic()
        if path.startswith("/api/"):
            return self.for_ollama()
        if path.startswith("/v1/responses"):
            return replace(self, field=_RESPONSES_FIELDS.get(self.field, self.field)).for_openai()
        return self.for_openai()

    def for_openai(self) -> Json:
        kind = "invalid_request_error" if self.status < 500 else "server_error"
        if self.status == 429:
            kind = "rate_limit_error"
        error = {"message": self.message, "type": kind, "param": self.field, "code": self.code}
        return {"error": error}

    def for_anthropic(self) -> Json:
        kind = _ANTHROPIC_TYPES.get(self.status, "invalid_request_error")
        return {"type": "error", "error": {"type": kind, "message": self.message}}

    def for_ollama(self) -> Json:
        return {"error": self.message}
