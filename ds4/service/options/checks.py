"""The types and ranges of a request's settings, for the HTTP APIs and the Python API alike."""

from dataclasses import replace
from math import inf
from typing import Annotated, Any, TypeVar

from pydantic import BeforeValidator, ConfigDict, Field, TypeAdapter, ValidationError

from ds4.engine.request import Sampling
from ds4.errors import RequestError
from ds4.service.requests import Generation
from ds4.settings import Pooling


def _whole(value: object) -> object:
    """JSON has one kind of number, so 5.0 counts as 5."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


Integer = Annotated[int, BeforeValidator(_whole)]
Number = Annotated[float, Field(allow_inf_nan=False)]
Probability = Annotated[Number, Field(ge=0, le=1)]
Temperature = Annotated[Number, Field(ge=0)]
Factor = Annotated[Number, Field(ge=1e-6)]
_Count = Annotated[Integer, Field(ge=0)]

_KINDS: dict[str, Any] = {
    "temperature": Temperature,
    "top_p": Probability,
    "top_k": Annotated[Integer, Field(ge=-1)],
    "min_p": Probability,
    "repetition_penalty": Factor,
    "presence_penalty": Number,
    "frequency_penalty": Number,
    "logit_bias": dict[_Count, Annotated[float, Field(lt=inf)]],
    "seed": Integer,
    "max_tokens": _Count,
    "min_tokens": _Count,
    "stop": tuple[str, ...],
    "prompt": Annotated[list[_Count], Field(fail_fast=True, strict=False)],
    "trust_remote_code": bool,
    "pooling": Pooling,
    "context": _Count,
    "memory_mb": Annotated[Number, Field(ge=0)],
}
_ADAPTERS = {
    name: TypeAdapter(kind | None, config=ConfigDict(strict=True)) for name, kind in _KINDS.items()
}

_Fields = TypeVar("_Fields", Generation, Sampling)


def checked(name: str, value: object) -> Any:
    """The value in its plain type. Raises a RequestError that names the setting and the cause."""
    try:
        return _ADAPTERS[name].validate_python(value)
    except ValidationError as error:
        first = error.errors()[0]
        problem = first["msg"].replace("Input should", "must", 1)
        place = f"each entry of {name}" if first["loc"] else name
        raise RequestError(f"{place} {problem}, not {first['input']!r:.80}", name) from None


def checked_generation(generation: Generation, vocabulary: int) -> Generation:
    sampling = _with_checked_fields(generation.sampling)
    if (token := max(sampling.logit_bias, default=0)) >= vocabulary:
        message = f"logit_bias names token {token}, but ids run from 0 to {vocabulary - 1}"
        raise RequestError(message, "logit_bias")
    generation = _with_checked_fields(generation)
    return replace(generation, sampling=sampling, stop=tuple(filter(None, generation.stop)))


def _with_checked_fields(settings: _Fields) -> _Fields:
    given = vars(settings).items()
    return replace(settings, **{k: checked(k, value) for k, value in given if k in _ADAPTERS})
