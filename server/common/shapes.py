"""What the request shapes of all the APIs are built from."""

import reprlib
from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any, ClassVar, Literal, Self, TypeVar

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    GetPydanticSchema,
    PlainValidator,
    ValidationError,
    create_model,
    model_validator,
)
from pydantic_core import PydanticCustomError, core_schema

from ds4.server.http.body import field_name, invalid
from ds4.server.http.limits import MAX_MESSAGES, MAX_STOP_LENGTH, MAX_STOPS, MAX_TOOLS
from ds4.server.http.wire import Json
from ds4.service.options import checks


class Shape(BaseModel):
    """A JSON object with strict types, in which null means absent and unknown fields pass."""

    model_config = ConfigDict(strict=True, frozen=True, protected_namespaces=())

    unsupported: ClassVar[Mapping[str, Sequence[object]]] = {}
    """Known fields that cannot be honoured, each with the values that ask for nothing."""

    @classmethod
    def read(cls, body: Json) -> Self:
        try:
            return cls.model_validate(body)
        except ValidationError as error:
            first = error.errors()[0]
            path = list(first["loc"])
            if path[-1:] == ["[key]"]:
                del path[-2:]
            if first["type"] == "refused":
                path += first["ctx"]["path"]
            problem = "Input should be an object" if first["type"] == "model_type" else first["msg"]
            if first["type"] == "literal_error":
                problem += f", not {reprlib.repr(first['input'])}"
            raise invalid(field_name(path), problem[0].lower() + problem[1:]) from None

    def require(self, *fields: str) -> None:
        """For validators of objects whose `type` decides which fields they need."""
        for field in fields:
            if field not in self.model_fields_set:
                raise refuse(field, "field required")

    @model_validator(mode="before")
    @classmethod
    def _screen(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        given = {key: value for key, value in data.items() if value is not None}
        for field, neutral in cls.unsupported.items():
            if field in given and given[field] not in neutral:
                raise refuse(field, "not supported by this server")
        return given


def refuse(field: str | tuple[str | int, ...], problem: str) -> PydanticCustomError:
    """For a validator to raise about one of its value's fields, or about a path into the value."""
    path = [field] if isinstance(field, str) else field
    return PydanticCustomError("refused", "{problem}", {"path": path, "problem": problem})


def by_type(shapes: Mapping[str, type[Shape]], default: str | None = None) -> PlainValidator:
    """Validates an object with the shape that its `type` names.

    A discriminated union would add a step to the path of each error that the body does not have.
    """
    names: Any = Literal[tuple(shapes)]
    typed = create_model("Typed", __base__=Shape, type=(names, default or ...))

    def validate(value: object) -> Shape:
        return shapes[dict(typed.model_validate(value))["type"]].model_validate(value)

    return PlainValidator(validate)


def string_or_list(wrap: Callable[[str], object]) -> BeforeValidator:
    """Read a bare string as a list of one. A union would blur which field is at fault."""

    def widen(value: object) -> object:
        if isinstance(value, str):
            return [wrap(value)]
        if not isinstance(value, list):
            raise PydanticCustomError("string_or_list", "Input should be a string or a list")
        return value

    return BeforeValidator(widen)


def expecting(what: str) -> GetPydanticSchema:
    """Reports any fault inside the field as one error, in place of one for each alternative."""
    return GetPydanticSchema(
        lambda source, handler: core_schema.custom_error_schema(
            handler(source), "expected", custom_error_message=f"Input should be {what}"
        )
    )


Integer = checks.Integer
Limit = Annotated[Integer, Field(ge=1)]
MaxTokens = Annotated[
    Integer | None, Field(ge=-1), AfterValidator(lambda limit: None if limit == -1 else limit)
]
"""0 only fills the cache. Clients of llama.cpp write "no limit" as -1."""
Name = Annotated[str, Field(min_length=1)]
Element = TypeVar("Element")
# Only the first fault is reported, and a long list could hold a million.
Many = Annotated[list[Element], Field(fail_fast=True)]
Messages = Annotated[Many[Element], Field(max_length=MAX_MESSAGES)]
Tools = Annotated[Many[Element], Field(max_length=MAX_TOOLS)]
Stop = Annotated[str, Field(max_length=MAX_STOP_LENGTH)]
StopList = Annotated[Many[Stop], Field(max_length=MAX_STOPS)]
Stops = Annotated[StopList, string_or_list(str)]
AS_TYPE = BeforeValidator(lambda value: {"type": value} if isinstance(value, str) else value)
