"""Ollama's `keep_alive`: how long a model stays loaded after the request."""

import logging
import math
import re

log = logging.getLogger(__name__)

_UNIT_SECONDS = {"ns": 1e-9, "us": 1e-6, "µs": 1e-6, "μs": 1e-6, "ms": 1e-3}
_UNIT_SECONDS |= {"s": 1, "m": 60, "h": 3600}
_NUMBER = r"(?:\d+(?:\.\d*)?|\.\d+)"
_PART = re.compile(f"({_NUMBER})({'|'.join(_UNIT_SECONDS)})")
_DURATION = re.compile(f"[-+]?(?:{_NUMBER}|(?:{_PART.pattern})+)")
_LONGEST_TEXT = 64
_FOREVER_SECONDS = 100 * 365 * 86400


def read_keep_alive(value: object) -> float | None:
    """Takes seconds or a duration as Go writes it, such as "1h30m". Below 0 is infinity.

    Anything else counts as not given, because clients of release 1 could send any value.
    """
    if value is None or value == "":
        return None
    if isinstance(value, int | float) and not isinstance(value, bool):
        seconds = value
    elif isinstance(value, str) and len(value) <= _LONGEST_TEXT and _DURATION.fullmatch(value):
        parts = _PART.findall(value) or [(value.lstrip("+-"), "s")]
        seconds = sum(float(number) * _UNIT_SECONDS[unit] for number, unit in parts)
        seconds = -seconds if value.startswith("-") else seconds
    else:
        log.warning('Ignoring a keep_alive that is not seconds or a duration such as "1h30m"')
        return None
    return seconds if 0 <= seconds < _FOREVER_SECONDS else math.inf
