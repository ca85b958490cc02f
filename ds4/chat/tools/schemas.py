"""Looks into the JSON schema of a tool's parameters."""

import re
from collections.abc import Mapping
from typing import Any
from urllib.parse import unquote

from ds4.chat.grammar.lark import Grammar, Schema, SchemaError, Slot, properties, quote, regex

_JSON_TYPES = {
    str: "string",
    bool: "boolean",
    int: "integer",
    float: "number",
    list: "array",
    dict: "object",
    type(None): "null",
}
_ASSERTIONS = frozenset(
    """allOf anyOf oneOf not if then else $ref enum const pattern format minLength maxLength
    items prefixItems contains minItems maxItems uniqueItems unevaluatedItems patternProperties
    propertyNames minProperties maxProperties dependentRequired dependentSchemas dependencies
    unevaluatedProperties""".split()  # noqa: SIM905
)
_MOST_BRANCHES = 256
_DATE = (
    r"\d{4}-((0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
    r"|\d\d(0[48]|[2468][048]|[13579][26])-02-29"
)
_TIME = r"([01]\d|2[0-3])(:[0-5]\d){2}(\.\d{1,9})?(Z|[+-]([01]\d|2[0-3]):[0-5]\d)"
_LABEL = "[a-zA-Z0-9]([a-zA-Z0-9-]{0,61}[a-zA-Z0-9])?"
_MAILBOX_WORD = "[a-zA-Z0-9!#$%&'*+/=?^_`{|}~-]+"
_OCTET = r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_GROUP = "[0-9a-fA-F]{1,4}"
_IPV6 = "|".join(
    [f"({_GROUP}:){{7}}{_GROUP}", f"::({_GROUP}(:{_GROUP}){{0,6}})?", f"({_GROUP}:){{7}}:"]
    + [f"({_GROUP}:){{{n}}}:({_GROUP}(:{_GROUP}){{0,{6 - n}}})?" for n in range(1, 7)]
)
_URI_CHARACTER = "([a-zA-Z0-9._~!$&'()*+,;=:@-]|%[0-9a-fA-F]{2})"
_URI = (
    rf"[a-zA-Z][a-zA-Z0-9+.-]*:(//({_URI_CHARACTER}*|\[({_IPV6})\](:\d+)?)|{_URI_CHARACTER}*)"
    rf"(/{_URI_CHARACTER}*)*(\?({_URI_CHARACTER}|[/?])*)?(#({_URI_CHARACTER}|[/?])*)?"
)
_HOURS = r"T(\d+H(\d+M(\d+S)?)?|\d+M(\d+S)?|\d+S)"
_FORMATS = {
    "duration": rf"P(\d+W|{_HOURS}|(\d+Y(\d+M(\d+D)?)?|\d+M(\d+D)?|\d+D)({_HOURS})?)",
    "email": rf"{_MAILBOX_WORD}(\.{_MAILBOX_WORD})*@{_LABEL}(\.{_LABEL})+",
    "hostname": rf"{_LABEL}(\.{_LABEL})*",
    "ipv4": rf"{_OCTET}(\.{_OCTET}){{3}}",
    "ipv6": _IPV6,
    "uri": _URI,
    "date": _DATE,
    "time": _TIME,
    "date-time": f"({_DATE})T{_TIME}",
    "uuid": "[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}",
}


def json_type(value: object) -> str | None:
    return _JSON_TYPES.get(type(value))


def as_object(parameters: Schema) -> Schema:
    """A call gives the parameters that a schema lists and no others, unless it allows them."""
    closed = {"additionalProperties": False} if "properties" in parameters else {}
    return {"type": "object", **closed, **parameters}


def branches(schema: object, root: Schema) -> list[Schema]:
    """The alternatives of a schema, without references and with at most one type each."""
    found: list[Schema] = []
    pending = [schema]
    for _ in range(_MOST_BRANCHES):
        if not pending:
            return found
        each = pending.pop()
        if not isinstance(each, Mapping):
            found.append({})
            continue
        key = next((key for key in ("$ref", "anyOf", "oneOf", "allOf") if key in each), "type")
        value = each.get(key)
        rest = {name: item for name, item in each.items() if name != key}
        if key == "$ref":
            parts = [_resolve(value, root)]
        elif isinstance(value, list) and (key != "allOf" or len(value) == 1):
            parts = [{"type": item} for item in value] if key == "type" else value
        else:
            found.append(each)
            continue
        pending += [{**rest, **part} if isinstance(part, Mapping) else rest for part in parts[::-1]]
    raise SchemaError("$ref or anyOf leads to too many alternatives")


def parameter_types(parameters: Schema, key: str) -> frozenset[str]:
    """The JSON types that a parameter may have. Empty if the schema does not say."""
    types: set[object] = set()
    try:
        for whole in branches(parameters, parameters):
            if key in properties(whole):
                for branch in branches(properties(whole)[key], parameters):
                    if isinstance(kind := branch.get("type"), str):
                        types.add(kind)
                    else:
                        types.update(map(json_type, listed_values(branch) or ()))
    except SchemaError:
        return frozenset()
    return frozenset(
        kind for kind in types if kind in _JSON_TYPES.values() if isinstance(kind, str)
    )


def listed_values(branch: Schema) -> list[Any] | None:
    """The values of a `const` or an `enum` that fit the branch's type."""
    values = [branch["const"]] if "const" in branch else branch.get("enum")
    if not isinstance(values, list):
        return None
    kinds = ("integer", "number") if branch.get("type") == "number" else (branch.get("type"),)
    return [value for value in values if kinds == (None,) or json_type(value) in kinds]


def members(branch: Schema) -> list[tuple[str, object, bool]]:
    """Each property's name, its schema, and whether it is required."""
    refuse_others(branch)
    listed, required = branch.get("properties", {}), branch.get("required", [])
    if not isinstance(listed, Mapping):
        raise SchemaError("properties must be an object")
    if not isinstance(required, list) or not all(isinstance(key, str) for key in required):
        raise SchemaError("required must be a list of names")
    keys = dict.fromkeys([*listed, *required])
    others = branch.get("additionalProperties", {})
    return [(key, listed.get(key, others), key in required) for key in keys]


def refuse_others(branch: Schema, *handled: str) -> None:
    for keyword in branch:
        if keyword in _ASSERTIONS and keyword not in handled:
            raise SchemaError(f"{keyword} cannot be enforced in this model's tool calls")


def bounds(branch: Schema, low: str, high: str) -> tuple[int, int | None]:
    for keyword in (low, high):
        if type(branch.get(keyword, 0)) is not int or branch.get(keyword, 0) < 0:
            raise SchemaError(f"{keyword} must be a whole number")
    return branch.get(low, 0), branch.get(high)


def raw_string_rule(grammar: Grammar, branch: Schema, end: str) -> str:
    """A string that stands unescaped, and the marker that ends it."""
    if isinstance(slot := branch.get("slot"), Slot):
        return grammar.slot(slot, end)
    format = _FORMATS.get(str(branch.get("format")))
    refuse_others(branch, "pattern", "minLength", "maxLength", "format" if format else "")
    shortest, longest = bounds(branch, "minLength", "maxLength")
    conditions = [
        regex(f"(?s:.{{{shortest},{'' if longest is None else longest}}})"),
        f"~(/(?s:.*)/ {quote(end.strip())} /(?s:.*)/)",
    ]
    if format:
        conditions.append(regex(format))
    if "pattern" in branch:
        conditions.append(regex(_whole_match(branch["pattern"])))
    return grammar.lexeme(f"({' & '.join(conditions)}) {quote(end)}")


def rooted(branch: Schema, root: Schema) -> Schema:
    """A part of a schema that stands alone: its references lead into a copy of the whole."""
    moved: Schema = _move_references(branch)
    return moved if moved == branch else {**moved, "$defs": {"root": _move_references(root)}}


def _move_references(value: Any) -> Any:
    if isinstance(value, list):
        return [_move_references(item) for item in value]
    if not isinstance(value, Mapping):
        return value
    return {
        key: "#/$defs/root" + item[1:]
        if key == "$ref" and isinstance(item, str) and item.startswith("#")
        else _move_references(item)
        for key, item in value.items()
    }


def _resolve(reference: object, root: Schema) -> object:
    start, *steps = unquote(str(reference)).split("/")
    target: object = root if start == "#" else None
    for step in steps:
        key = step.replace("~1", "/").replace("~0", "~")
        target = target.get(key) if isinstance(target, Mapping) else None
    if target is None:
        raise SchemaError(f"$ref {reference!r} leads nowhere in the schema")
    return target


def _whole_match(pattern: object) -> str:
    """A schema's pattern matches anywhere unless it is anchored."""
    if not isinstance(pattern, str):
        raise SchemaError("pattern must be a string")
    start = "" if pattern.startswith("^") else "(?s:.*)"
    core, anchored = re.subn(r"(?<!\\)\$$", "", pattern.removeprefix("^"))
    return f"{start}(?:{core}){'' if anchored else '(?s:.*)'}"
