"""Reading a request's JSON body, whatever content type it claims."""

import json
import math
import re
from collections.abc import Iterable
from typing import Any

from starlette.requests import Request

from ds4.errors import RequestError
from ds4.server.wire import Json

_MAX_DEPTH = 100
# The parser joins whole pairs, so any surrogate that is left is half of one.
_SURROGATE = re.compile("[\ud800-\udfff]")


async def read_body(request: Request) -> Json:
    raw = await request.body()
    try:
        body = json.loads(raw)
    except (ValueError, RecursionError) as error:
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
    if len(path) > _MAX_DEPTH:
        raise invalid(field_name(path[:1]), f"is nested more than {_MAX_DEPTH} levels deep")
    if isinstance(value, list):
        return [_clean(item, (*path, index)) for index, item in enumerate(value)]
    if isinstance(value, dict):
        pairs = ((_clean(key, path), item) for key, item in value.items())
        return {key: _clean(item, (*path, key)) for key, item in pairs}
    return value
