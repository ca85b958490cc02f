"""Responses' kinds of tool, all shown to the model as plain functions."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Literal, Self

from pydantic import Field, model_validator

from ds4.chat.conversation import Tool, ToolChoice
from ds4.server.common.shapes import Shape, Tools, refuse
from ds4.server.common.tools import Function


def flat_name(namespace: str | None, name: str) -> str:
    return f"{namespace.rstrip('_')}__{name}" if namespace else name


class InputFormat(Shape):
    syntax: str = ""
    definition: str = ""


class Definition(Function):
    type: str
    name: str = ""
    format: InputFormat = InputFormat()
    tools: Tools["Definition"] = Field(default_factory=list)

    @model_validator(mode="after")
    def _is_named(self) -> Self:
        if self.type in ("function", "custom", "namespace") and not self.name:
            raise refuse("name", "field required")
        return self

    def tool(self) -> Tool:
        if self.type != "custom":
            return super().tool()
        meaning = "The tool's raw input."
        if self.format.definition:
            meaning += f" It must fit this {self.format.syntax} grammar:\n{self.format.definition}"
        properties = {"input": {"type": "string", "description": meaning}}
        parameters = {"type": "object", "properties": properties, "required": ["input"]}
        return Tool(self.name, self.description, parameters)


@dataclass(frozen=True)
class Offered:
    """A tool as the model sees it, and how the client knows it."""

    tool: Tool
    name: str
    namespace: str | None
    custom: bool


def flatten(definitions: Iterable[Definition], namespace: str | None = None) -> Iterator[Offered]:
    """Hosted tools are left out: agents offer them unasked, and work without them."""
    for definition in definitions:
        if definition.type == "namespace":
            yield from flatten(definition.tools, definition.name)
        elif definition.type in ("function", "custom"):
            tool = replace(definition.tool(), name=flat_name(namespace, definition.name))
            yield Offered(tool, definition.name, namespace, definition.type == "custom")


class Reference(Shape):
    name: str = ""
    namespace: str | None = None

    @property
    def flat(self) -> str:
        return flat_name(self.namespace, self.name)


class ToolChoiceField(Reference):
    type: Literal["auto", "none", "required", "function", "custom", "allowed_tools"]
    mode: Literal["auto", "required"] = "auto"
    tools: Tools[Reference] = Field(default_factory=list)

    @model_validator(mode="after")
    def _is_complete(self) -> Self:
        if self.type in ("function", "custom"):
            self.require("name")
        elif self.type == "allowed_tools":
            self.require("tools")
        return self

    def choice(self, parallel: bool) -> ToolChoice:
        match self.type:
            case "function" | "custom":
                return ToolChoice("required", self.flat, parallel)
            case "allowed_tools":
                return ToolChoice(self.mode, parallel=parallel)
            case mode:
                return ToolChoice(mode, parallel=parallel)

    def allows(self, name: str) -> bool:
        return self.type != "allowed_tools" or any(tool.flat == name for tool in self.tools)
