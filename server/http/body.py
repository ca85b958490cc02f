"""Reading a request's JSON body, whatever content type it claims."""

import asyncio
import json
import math
import re
from collections.abc import Callable, Iterable
from itertools import islice
from typing import Any, TypeVar

from starlette.requests import Request

from ds4.errors import RequestError
from ds4.server.http.errors import TooLargeError
from ds4.server.http.limits import MAX_BODY_BYTES, MAX_DEPTH, MAX_VALUES
from ds4.server.http.wire import Json

_PARSED_IN_PLACE = 1 << 15
"""Bytes. For a smaller body, the trip to another thread would cost more than the work."""
_TOO_DEEP = f"is nested more than {MAX_DEPTH} levels deep"
# The parser joins whole pairs, so any surrogate that is left is half of one.
_SURROGATE = re.compile("[\ud800-\udfff]")
_VALUE = re.compile(rb'"(?:[^"\\]++|\\.)*+"?|[\[{]|[\w.+-]++')

Body = TypeVar("Body")


async def read_body(request: Request, validate: Callable[[Json], Body]) -> tuple[Json, Body]:
    """The JSON object, and what `validate` makes of it."""

    def read(data: bytearray) -> tuple[Json, Body]:
        raw = _parse(data)
        return raw, validate(raw)

    data = await _receive(request)
    return read(data) if len(data) <= _PARSED_IN_PLACE else await asyncio.to_thread(read, data)


async def _receive(request: Request) -> bytearray:
    too_large = f"the request body is larger than {MAX_BODY_BYTES >> 20} MiB"
    if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise TooLargeError(too_large)
    data = bytearray()
    async for chunk in request.stream():
        data += chunk
        if len(data) > MAX_BODY_BYTES:
            raise TooLargeError(too_large)
    return data


def _parse(data: bytearray) -> Json:
    # Counted first, because the parser holds every other thread up until it is done.
    if len(data) > MAX_VALUES and any(islice(_VALUE.finditer(data), MAX_VALUES, None)):
        raise TooLargeError(f"the request body holds more than {MAX_VALUES} JSON values")
    try:
        body = json.loads(data)
    except RecursionError:
        raise RequestError(f"the request body {_TOO_DEEP}") from None
    except ValueError as error:
        raise RequestError(f"the request body is not valid JSON: {error}") from None
    if not isinstance(body, dict):
        raise RequestError("the request body must be a JSON object")
    cleaned: Json = _clean(body, ())
    return cleaned


def field_name(path: Iterable[str | int]) -> str:
    """The path as clients write it: messages[0].content."""
    steps = (f"[{step}]" if isinstance(step, int) else f".{step}" for step in path)
    return "".join(steps).removeprefix(".")


def invalid(field: str, problem: str) -> RequestError:
    return RequestError(f"{field}: {problem}", field)


def _clean(value: Any, path: tuple[str | int, ...]) -> Any:
    """Mend or refuse what Python's parser lets through and later stages would choke on."""
    if isinstance(value, str):
        return value if value.isascii() else _SURROGATE.sub("\ufffd", value)
    if isinstance(value, float) and not math.isfinite(value):
        raise invalid(field_name(path), "must be a finite number")
    if len(path) > MAX_DEPTH:
        raise invalid(field_name(path[:1]), _TOO_DEEP)
    if isinstance(value, list):
        return [_clean(item, (*path, index)) for index, item in enumerate(value)]
    if isinstance(value, dict):
        pairs = ((_clean(key, path), item) for key, item in value.items())
        return {key: _clean(item, (*path, key)) for key, item in pairs}
    return value
