"""Parses a request's JSON body, whatever content type it claims."""

import json
import math
from collections.abc import Callable, Iterable
from typing import Any

from ds4.cancellation import check_cancelled
from ds4.chat.tokenizer import whole_characters
from ds4.errors import RequestError
from ds4.server.http.limits import MAX_DEPTH
from ds4.server.http.wire import Json

_TOO_DEEP = f"is nested more than {MAX_DEPTH} levels deep"


def parse_body(data: bytearray) -> Json:
    """The JSON object in `data`, which is emptied to free its memory. Raises RequestError."""
    try:
        body = json.loads(
            data,
            object_hook=_interruptible(lambda members: members),
            parse_int=_interruptible(int),
            parse_float=_interruptible(float),
        )
    except RecursionError:
        raise RequestError(f"the request body {_TOO_DEEP}") from None
    except ValueError as error:
        raise RequestError(f"the request body is not valid JSON: {error}") from None
    finally:
        data.clear()
    if not isinstance(body, dict):
        raise RequestError("the request body must be a JSON object")
    cleaned: Json = _clean(body, ())
    return cleaned


def _interruptible(convert: Callable[[Any], object]) -> Callable[[Any], object]:
    """The parser is written in C, and lets other threads run only while it calls into Python."""

    def hook(value: Any) -> object:
        check_cancelled()
        return convert(value)

    return hook


def field_name(path: Iterable[str | int]) -> str:
    """The path as clients write it: messages[0].content."""
    steps = (f"[{step}]" if isinstance(step, int) else f".{step}" for step in path)
    return "".join(steps).removeprefix(".")


def invalid(field: str, problem: str) -> RequestError:
    return RequestError(f"{field}: {problem}", field)


def _clean(value: Any, path: tuple[str | int, ...]) -> Any:
    """Mends or refuses what Python's parser accepts but later stages cannot handle."""
    if isinstance(value, str):
        return whole_characters(value)
    if isinstance(value, float) and not math.isfinite(value):
        raise invalid(field_name(path), "must be a finite number")
    if len(path) > MAX_DEPTH:
        raise invalid(field_name(path[:1]), _TOO_DEEP)
    if isinstance(value, list):
        check_cancelled()
        for index, item in enumerate(value):
            value[index] = _clean(item, (*path, index))
    elif isinstance(value, dict):
        pairs = ((whole_characters(key), item) for key, item in value.items())
        return {key: _clean(item, (*path, key)) for key, item in pairs}
    return value
