"""Tool definitions, calls and answer formats in OpenAI's shapes, which Ollama borrows."""

from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from ds4.chat.conversation import InputGrammar, Tool, ToolCall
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


class Grammar(Shape):
    syntax: Literal["lark", "regex"] = "lark"
    definition: str = ""


class InputFormat(Grammar):
    grammar: Grammar | None = None
    """Chat completions nest the two fields that Responses has here."""


class Custom(Shape):
    """A tool that takes raw text. The model sees a function with one string, `input`."""

    name: Name
    description: str = ""
    format: InputFormat = InputFormat()

    def tool(self) -> Tool:
        meaning, given, grammar = "The tool's raw input.", self.format.grammar or self.format, None
        if given.definition:
            grammar = InputGrammar(given.syntax, given.definition)
            meaning += f" It must fit this {given.syntax} grammar:\n{given.definition}"
        properties = {"input": {"type": "string", "description": meaning}}
        parameters = {"type": "object", "properties": properties, "required": ["input"]}
        return Tool(self.name, self.description, parameters, grammar=grammar)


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
