"""Tool definitions, calls and answer formats in OpenAI's shapes, which Ollama borrows."""

from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from ds4.chat.conversation import Tool, ToolCall
from ds4.server.common.shapes import Name, Shape
from ds4.server.http.wire import Json, dump


class Function(Shape):
    name: Name
    description: str = ""
    parameters: Json = Field(default_factory=lambda: {"type": "object", "properties": {}})
    strict: bool = False

    def tool(self) -> Tool:
        return Tool(self.name, self.description, self.parameters, self.strict)


class FunctionTool(Shape):
    type: Literal["function"] = "function"
    function: Function


def _as_json_text(value: object) -> object:
    return dump(value) if isinstance(value, dict) else value


class CalledFunction(Shape):
    name: str
    arguments: Annotated[str, BeforeValidator(_as_json_text)] = "{}"


class Call(Shape):
    id: str = ""
    function: CalledFunction

    def call(self) -> ToolCall:
        return ToolCall(self.id, self.function.name, self.function.arguments)


class Format(Shape):
    type: Literal["text", "json_object", "json_schema"] = "text"
    given_schema: Json | None = Field(default=None, alias="schema")
    strict: bool = False

    def answer_schema(self) -> Json | None:
        if self.type == "text":
            return None
        return {"type": "object"} if self.given_schema is None else self.given_schema
