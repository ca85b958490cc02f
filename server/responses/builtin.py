"""The tools that OpenAI defines and the client runs. The model sees each as a function."""

from dataclasses import dataclass
from typing import Literal

from pydantic import Field, ValidationError

from ds4.chat.conversation import Tool
from ds4.server.common.shapes import Integer, Shape
from ds4.server.http.wire import Json


class ShellAction(Shape):
    commands: list[str]
    timeout_ms: Integer | None = None
    max_output_length: Integer | None = None


class LocalShellAction(Shape):
    type: Literal["exec"] = "exec"
    command: list[str]
    env: dict[str, str] = Field(default_factory=dict)
    timeout_ms: Integer | None = None
    user: str | None = None
    working_directory: str | None = None


class PatchOperation(Shape):
    type: Literal["create_file", "update_file", "delete_file"]
    path: str
    diff: str = ""


@dataclass(frozen=True)
class Builtin:
    tool: Tool
    field: str
    """The field of the call's item that holds the arguments."""
    shape: type[Shape]

    def call_fields(self, arguments: Json) -> Json | None:
        """The item for a call with these arguments, or None if they do not fit the tool."""
        try:
            value = self.shape.model_validate(arguments).model_dump(exclude_none=True)
        except ValidationError:
            return None
        return {"type": f"{self.tool.name}_call", self.field: value}


def _function(name: str, description: str, required: Json, optional: Json) -> Tool:
    parameters = {"type": "object", "properties": required | optional, "required": list(required)}
    return Tool(name, description, parameters)


_STRINGS = {"type": "array", "items": {"type": "string"}}
_SHELL = _function(
    "shell",
    "Runs shell commands in order, and returns their output.",
    {"commands": _STRINGS},
    {"timeout_ms": {"type": "integer"}},
)
_LOCAL_SHELL = _function(
    "local_shell",
    'Runs a program with its arguments, such as ["sh", "-c", "ls"], and returns its output.',
    {"command": _STRINGS},
    {"working_directory": {"type": "string"}, "timeout_ms": {"type": "integer"}},
)
_APPLY_PATCH = _function(
    "apply_patch",
    "Creates, updates or deletes a file. To create one, start each line of the diff with +. "
    "To update one, start each hunk with a line of @@, and each of its lines with a space "
    "(unchanged), - (removed) or + (added).",
    {
        "type": {"type": "string", "enum": ["create_file", "update_file", "delete_file"]},
        "path": {"type": "string"},
    },
    {"diff": {"type": "string"}},
)
BUILTINS = {
    "shell": Builtin(_SHELL, "action", ShellAction),
    "local_shell": Builtin(_LOCAL_SHELL, "action", LocalShellAction),
    "apply_patch": Builtin(_APPLY_PATCH, "operation", PatchOperation),
}
