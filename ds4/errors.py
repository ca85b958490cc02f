"""Errors whose message is fit to show to a user."""

from collections.abc import Iterator
from contextlib import contextmanager


class Ds4Error(Exception):
    """The base of every error that ds4 raises on purpose."""


class ModelError(Ds4Error):
    """The model cannot be found, read or run as configured."""


class RequestError(Ds4Error):
    """The request is wrong, or asks for something this model cannot do."""

    def __init__(self, message: str, field: str | None = None) -> None:
        super().__init__(message)
        self.field = field


class ContextOverflowError(RequestError):
    """The prompt leaves no room for a reply."""

    def __init__(self, tokens: int, maximum: int, field: str | None = None) -> None:
        # Agents match this wording to decide when to compact their history.
        super().__init__(f"prompt is too long: {tokens} tokens > {maximum} maximum", field)


class EngineError(Ds4Error):
    """A valid request failed while it ran."""


@contextmanager
def os_errors(verb: str, what: object = None, kind: type[Ds4Error] = Ds4Error) -> Iterator[None]:
    """Turns an OSError into "cannot VERB WHAT: reason". By default `what` is the error's file."""
    try:
        yield
    except OSError as error:
        raise kind(f"cannot {verb} {what or error.filename}: {error.strerror or error}") from error
