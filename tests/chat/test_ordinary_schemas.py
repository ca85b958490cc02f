"""Schemas as pydantic and zod write them."""

import datetime
import decimal
import enum
import ipaddress
import json
import pathlib
from typing import Annotated, Literal

import jsonschema
import pydantic
import pytest

from ds4.chat.conversation import Message, Tool, ToolChoice
from ds4.errors import RequestError
from tests.chat.replies import ask, call, written
from tests.chat.test_constraints import babble, follow
from tests.chat.vendors import vendor

# One of each way to write a string: in JSON, between tags, and between Gemma's quote tokens.
FORMATS = ["qwen3", "qwen3.5", "gemma4"]
REQUIRED = ToolChoice("required")
Colour = enum.Enum("Colour", {"RED": "red", "BLUE": "blue"})
Digit = Annotated[int, pydantic.Field(ge=0, le=9)]


class Cat(pydantic.BaseModel):
    kind: Literal["cat"]


class Dog(pydantic.BaseModel):
    kind: Literal["dog"]


def holding(field):
    """An object's schema, from the type or the schema of its one member."""
    if isinstance(field, dict):
        return {"type": "object", "properties": {"x": field}, "required": ["x"]}
    return pydantic.create_model("Holder", x=field).model_json_schema()


def allows(name, schema, value, strict):
    """Whether a call may have this value."""
    model, tool = vendor(name), Tool("odd", "", schema, strict)
    text = written(model, ask(), Message("assistant", "", "Hm", (call("odd", x=value),)))
    try:
        follow(model, ask(tools=(tool,), tool_choice=REQUIRED), text)
    except AssertionError:
        return False
    return True


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize(
    ("field", "good", "bad"),
    [
        ({"type": "string", "format": "email"}, "a.b+c@example.org", "a..b@example.org"),
        (pydantic.HttpUrl, "https://example.org:80/a%20b?q=1/2#top", "example.org/a b"),
        ({"type": "string", "format": "uri"}, "urn:isbn:12", "no scheme"),
        ({"type": "string", "format": "hostname"}, "a-1.example.org", "-a.example.org"),
        (ipaddress.IPv4Address, "192.0.2.255", "192.0.2.256"),
        (ipaddress.IPv6Address, "2001:db8::1", "2001::db8::1"),
        (datetime.timedelta, "P1DT2H30M", "2 hours"),
        (pydantic.UUID4, "0" * 8 + "-0000-4000-8000-" + "0" * 12, "0" * 8 + "-0000" * 3 + "-"),
        (dict[Colour, Digit], {"blue": 1}, {"green": 1}),
        (list[pathlib.Path], ["/a b"], [1]),
        (
            {
                "type": "object",
                "propertyNames": {"type": "string"},
                "additionalProperties": {"type": "boolean"},
            },
            {"any": True},
            {"any": 1},
        ),
    ],
)
def test_a_strict_tool_holds_these_exactly(name, field, good, bad):
    assert allows(name, holding(field), good, strict=True)
    assert not allows(name, holding(field), bad, strict=True)


LOOSE = [
    (set[Digit], [1, 2], [10]),
    (tuple[Digit, bool], [1, True], [1, True, 1]),
    (dict[pydantic.UUID4, Digit], {}, {"a": 10}),
    (list[decimal.Decimal], [1.5], [True]),
    (Annotated[Cat | Dog, pydantic.Field(discriminator="kind")], {"kind": "dog"}, {"kind": "ox"}),
    ({"type": "string", "format": "hostname", "pattern": "^(?=.{1,9}$).*"}, "a.org", "a b"),
    ({"type": "string", "format": "colour", "maxLength": 3}, "red", "blue"),
    ({"type": "integer", "not": {"const": 3}, "maximum": 5}, 4, 6),
    ({"oneOf": [{"type": "integer"}, {"type": "number"}]}, 1.5, True),
    ({"type": "object", "patternProperties": {"^a": {"const": 2}}}, {"a": 2}, {"a": 1}),
]


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize(("field", "good", "bad"), LOOSE)
def test_of_a_forced_tool_that_is_not_strict_the_rest_is_held(name, field, good, bad):
    assert allows(name, holding(field), good, strict=False)
    assert not allows(name, holding(field), bad, strict=False)


def test_of_an_answers_schema_that_is_not_strict_the_rest_is_held():
    schema = holding(Annotated[set[Colour], pydantic.Field(max_length=1)])
    schema["additionalProperties"] = False
    with pytest.raises(RequestError, match="uniqueItems"):
        vendor("qwen3").format.prompt(ask(schema=schema))
    for seed in range(3):
        message = babble(
            vendor("qwen3"), ask(schema=schema, strict_schema=False, think=False), seed
        )
        jsonschema.validate(json.loads(message.content), schema)


@pytest.mark.parametrize(
    ("schema", "strict", "cause"),
    [
        ({"type": "strung"}, False, "strung"),
        ({"$ref": "#/$defs/missing"}, False, "missing"),
        ({"type": "string", "pattern": "^(?!a)"}, True, "look-around"),
    ],
)
def test_a_schema_that_stays_wrong_is_refused_with_its_cause(schema, strict, cause):
    with pytest.raises(RequestError, match=cause):
        vendor("qwen3").format.prompt(ask(schema=schema, strict_schema=strict))
