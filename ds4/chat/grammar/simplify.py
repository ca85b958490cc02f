"""Rewrites a JSON schema that cannot be enforced as it stands into ones that can."""

import json
import re
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

from llguidance import LLMatcher

from ds4.cancellation import check_cancelled
from ds4.chat.grammar.lark import Schema
from ds4.chat.tools.schemas import branches, listed_values

Node = dict[str, Any]

_HOLD_SCHEMAS = ("additionalProperties", "allOf", "anyOf", "items", "oneOf", "prefixItems")
_NAME_SCHEMAS = ("$defs", "definitions", "patternProperties", "properties")
_ANNOTATIONS = frozenset(("type", "title", "description"))
_ANY_TEXT_FORMATS = ("binary", "directory-path", "file-path", "password", "path")
_NEVER_ENFORCED = (
    "contains",
    "dependencies",
    "dependentRequired",
    "dependentSchemas",
    "else",
    "if",
    "maxContains",
    "minContains",
    "not",
    "propertyNames",
    "then",
    "unevaluatedItems",
    "unevaluatedProperties",
    "uniqueItems",
)
_SOMETIMES_ENFORCED = {
    "string": ("format", "pattern"),
    "number": ("exclusiveMaximum", "exclusiveMinimum", "maximum", "minimum", "multipleOf"),
}


def candidates(schema: Schema, *, strict: bool) -> Iterator[Schema]:
    """The schemas to try, from `schema` itself to the loosest. `schema` is left unchanged.

    Those for a strict schema allow no value that it forbids.
    """
    yield schema
    rewrites = [partial(_respell, root=schema), *(() if strict else (_loosen, _keep_structure))]
    for rewrite in rewrites:
        previous, schema = schema, _each_node(schema, rewrite)
        if schema != previous:
            yield schema


def subschemas(schema: Any) -> Iterator[Schema]:
    """`schema` and every schema inside it that can be enforced, in no fixed order."""
    pending = [schema]
    while pending:
        node = pending.pop()
        if isinstance(node, list):
            pending += node
        elif isinstance(node, bool):
            yield {}
        elif isinstance(node, Mapping):
            yield node
            pending += (node[key] for key in _HOLD_SCHEMAS if node.get(key))
            for key in _NAME_SCHEMAS:
                pending += named.values() if isinstance(named := node.get(key), Mapping) else ()


def _each_node(schema: Any, rewrite: Callable[[Node], None]) -> Any:
    """A copy, in which `rewrite` has changed every subschema."""
    if isinstance(schema, list):
        return [_each_node(item, rewrite) for item in schema]
    if not isinstance(schema, Mapping):
        return schema
    node = dict(schema)
    for key, value in schema.items():
        if key in _HOLD_SCHEMAS:
            node[key] = _each_node(value, rewrite)
        elif key in _NAME_SCHEMAS and isinstance(value, Mapping):
            node[key] = {name: _each_node(item, rewrite) for name, item in value.items()}
    check_cancelled()
    rewrite(node)
    return node


def _respell(node: Node, root: Schema) -> None:
    """Says the same with keywords that llguidance knows."""
    if node.get("uniqueItems") is False:
        del node["uniqueItems"]
    if node.get("format") in _ANY_TEXT_FORMATS:
        del node["format"]
    elif node.get("format") == "url":
        node["format"] = "uri"
    elif "pattern" not in node and (uuid := re.fullmatch(r"uuid(\d)", str(node.get("format")))):
        node.update(format="uuid", pattern=f"^.{{14}}{uuid[1]}.{{4}}[89ab]")
    if "propertyNames" in node and "properties" not in node and "patternProperties" not in node:
        _respell_names(node, branches(node["propertyNames"], root))


def _respell_names(node: Node, options: list[Schema]) -> None:
    if len(options) != 1:
        return
    names, values = options[0], node.get("additionalProperties", {})
    if (listed := listed_values(names)) is not None:
        node.update(properties=dict.fromkeys(map(str, listed), values), additionalProperties=False)
    elif set(names) - _ANNOTATIONS == {"pattern"}:
        node.update(patternProperties={str(names["pattern"]): values}, additionalProperties=False)
    elif set(names) - _ANNOTATIONS:
        return
    del node["propertyNames"]


def _loosen(node: Node) -> None:
    """Drops what llguidance cannot enforce."""
    for keyword in _NEVER_ENFORCED:
        node.pop(keyword, None)
    if "oneOf" in node:
        node.setdefault("anyOf", node.pop("oneOf"))
    for kind, keywords in _SOMETIMES_ENFORCED.items():
        for keyword in node.keys() & keywords:
            alone = json.dumps({"type": kind, keyword: node[keyword]})
            if LLMatcher.validate_grammar(f"start: %json {alone}"):
                del node[keyword]


def _keep_structure(node: Node) -> None:
    """Drops what only JSON's grammar can enforce, for tool formats that are not JSON."""
    for keyword in ("pattern", "minProperties", "maxProperties"):
        node.pop(keyword, None)
    if isinstance(node.get("allOf"), list) and len(node["allOf"]) > 1:
        del node["allOf"]
    if isinstance(patterns := node.pop("patternProperties", None), Mapping):
        _allow_any_of(node, "additionalProperties", list(patterns.values()))
    if isinstance(positions := node.pop("prefixItems", None), list):
        _allow_any_of(node, "items", positions)


def _allow_any_of(node: Node, keyword: str, schemas: list[Any]) -> None:
    others = [node[keyword]] if isinstance(node.get(keyword), Mapping) else []
    node[keyword] = {"anyOf": [*schemas, *others]}
