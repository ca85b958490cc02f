"""Responses' kinds of tool, all shown to the model as plain functions."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from ds4.chat.conversation import Tool, ToolChoice
from ds4.server.common.shapes import Many, Name, Shape, Tools, by_type
from ds4.server.common.tools import Custom, Function
from ds4.server.http.body import invalid
from ds4.server.http.limits import MAX_TOOLS
from ds4.server.responses.builtin import BUILTINS

# Only OpenAI's own servers or models can work these tools.
_HOSTED = (
    "clock",
    "code_interpreter",
    "computer",
    "computer_use_preview",
    "file_search",
    "image_generation",
    "mcp",
    "programmatic_tool_calling",
    "video_read",
    "web_search",
    "web_search_2025_08_26",
    "web_search_preview",
    "web_search_preview_2025_03_11",
)


def flat_name(namespace: str | None, name: str) -> str:
    return f"{namespace.rstrip('_')}__{name}" if namespace else name


@dataclass(frozen=True)
class Offered:
    """A tool as the model sees it, and the type, name and namespace that the client gave it."""

    tool: Tool
    type: str
    name: str
    namespace: str | None = None


class Definition(Shape):
    """A hosted tool, which is left out: agents offer them unasked, and work without them."""

    type: str

    def offered(self) -> Iterator[Offered]:
        yield from ()


class FunctionDefinition(Definition, Function):
    def offered(self) -> Iterator[Offered]:
        yield Offered(self.tool(), self.type, self.name)


class ToolSearch(FunctionDefinition):
    name: str = "tool_search"
    execution: Literal["server", "client"] = "server"

    def offered(self) -> Iterator[Offered]:
        if self.execution == "client":
            yield from super().offered()


class CustomDefinition(Definition, Custom):
    def offered(self) -> Iterator[Offered]:
        yield Offered(self.tool(), self.type, self.name)


class Skill(Shape):
    name: str = ""
    description: str = ""
    path: str = ""


class ShellEnvironment(Shape):
    type: str = "local"
    skills: Many[Skill] = Field(default_factory=list)


class BuiltinDefinition(Definition):
    environment: ShellEnvironment = ShellEnvironment()

    def offered(self) -> Iterator[Offered]:
        if self.environment.type != "local":  # A shell in a container is a hosted tool.
            return
        tool = BUILTINS[self.type].tool
        skills = "".join(
            f"\nThe skill {skill.name} is in {skill.path}: {skill.description}"
            for skill in self.environment.skills
        )
        yield Offered(replace(tool, description=tool.description + skills), self.type, tool.name)


_MEMBERS: dict[str, type[Definition]] = {"function": FunctionDefinition, "custom": CustomDefinition}


class Namespace(Definition):
    name: Name
    tools: Tools[Annotated[Definition, by_type(_MEMBERS)]] = Field(default_factory=list)

    def offered(self) -> Iterator[Offered]:
        for member in (each for definition in self.tools for each in definition.offered()):
            tool = replace(member.tool, name=flat_name(self.name, member.name))
            yield replace(member, tool=tool, namespace=self.name)


_DEFINITIONS: dict[str, type[Definition]] = {
    **_MEMBERS,
    "namespace": Namespace,
    **dict.fromkeys(BUILTINS, BuiltinDefinition),
    "tool_search": ToolSearch,
    **dict.fromkeys(_HOSTED, Definition),
}
Definitions = Tools[Annotated[Definition, by_type(_DEFINITIONS)]]


def offered_tools(definitions: Iterable[Definition]) -> dict[str, Offered]:
    """The tools by the names that the model sees. A later definition replaces an earlier one."""
    tools: dict[str, Offered] = {}
    for count, offered in enumerate(each for given in definitions for each in given.offered()):
        name = offered.tool.name
        if count == MAX_TOOLS:
            raise invalid("tools", f"must hold at most {MAX_TOOLS}, those in namespaces included")
        if tools.get(name, offered).type != offered.type:
            raise invalid("tools", f"two tools of different types are both named {name!r}")
        tools[name] = offered
    return tools


class Reference(Shape):
    type: str = "function"
    name: str = ""
    namespace: str | None = None

    @property
    def flat(self) -> str:
        return flat_name(self.namespace, self.name or self.type)


class ToolChoiceField(Reference):
    type: Literal[
        "auto",
        "none",
        "required",
        "allowed_tools",
        "function",
        "custom",
        "shell",
        "local_shell",
        "apply_patch",
    ]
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
            case "auto" | "none" | "required" as mode:
                return ToolChoice(mode, parallel=parallel)
            case "allowed_tools":
                return ToolChoice(self.mode, parallel=parallel)
        return ToolChoice("required", self.flat, parallel)

    def allows(self, name: str) -> bool:
        return self.type != "allowed_tools" or any(tool.flat == name for tool in self.tools)
