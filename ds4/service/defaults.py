"""Sampling settings: the model's own defaults, and what a request lays over them."""

import logging
import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ds4.engine.request import Sampling
from ds4.errors import RequestError

log = logging.getLogger(__name__)

_RANGES = {
    "temperature": (0, math.inf),
    "top_p": (0, 1),
    "top_k": (0, math.inf),
    "min_p": (0, 1),
    "repetition_penalty": (1e-6, math.inf),
    "presence_penalty": (-math.inf, math.inf),
    "frequency_penalty": (-math.inf, math.inf),
}


def model_sampling(generation_config: Mapping[str, Any]) -> Sampling:
    values: dict[str, Any] = {}
    for name in _RANGES:
        value = generation_config.get(name)
        if _is_valid(name, value):
            values[name] = value
        elif value is not None:
            log.warning("Ignoring %s = %r in generation_config.json", name, value)
    if generation_config.get("do_sample") is False:
        values["temperature"] = 0.0
    return Sampling(**values)


def resolve_sampling(wanted: Sampling, defaults: Sampling, vocabulary: int) -> Sampling:
    for name, (low, high) in _RANGES.items():
        value = getattr(wanted, name)
        if value is not None and not _is_valid(name, value):
            raise RequestError(f"{name} must be a number from {low} to {high}, not {value!r}", name)
    for token, bias in wanted.logit_bias.items():
        if not 0 <= token < vocabulary:
            message = f"logit_bias names token {token}, but ids run from 0 to {vocabulary - 1}"
            raise RequestError(message, "logit_bias")
        if math.isnan(bias) or bias == math.inf:
            raise RequestError(f"logit_bias for token {token} cannot be {bias}", "logit_bias")
    unset = {name: getattr(defaults, name) for name in _RANGES if getattr(wanted, name) is None}
    sampling = replace(wanted, **unset)
    return replace(sampling, top_k=0) if (sampling.top_k or 0) >= vocabulary else sampling


def _is_valid(name: str, value: object) -> bool:
    if not isinstance(value, int if name == "top_k" else int | float):
        return False
    low, high = _RANGES[name]
    return low <= value <= high and abs(value) != math.inf
