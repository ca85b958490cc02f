"""The content blocks of Anthropic's messages, each with the text that the model gets for it."""

from collections.abc import Iterator
from typing import Annotated, Literal

from pydantic import Field, field_validator

from ds4.chat.conversation import Image, Message, Tool, ToolCall, omitted
from ds4.server.common.content import AS_TEXT_PART, PARTS, Content, Part, shown_in, text_of
from ds4.server.common.shapes import Many, Name, Shape, by_type, refuse
from ds4.server.http.wire import Json, dump

# A history that began with Anthropic's own models holds these, from work done on its servers.
_SKIPPED = (
    "advisor_tool_result",
    "bash_code_execution_tool_result",
    "code_execution_tool_result",
    "fallback",
    "mcp_tool_listing",
    "mcp_tool_result",
    "mcp_tool_use",
    "redacted_thinking",
    "server_tool_use",
    "text_editor_code_execution_tool_result",
    "tool_search_tool_result",
    "web_fetch_tool_result",
    "web_search_tool_result",
)


class ToolDefinition(Shape):
    type: Literal["custom"] = "custom"
    name: Name
    description: str = ""
    input_schema: Json
    strict: bool = False

    @field_validator("type", mode="before")
    @classmethod
    def _is_the_clients_own(cls, given: object) -> object:
        if given != "custom":
            raise refuse((), f"the built-in tool {given!r:.80} is not supported by this server")
        return given

    def tool(self) -> Tool:
        return Tool(self.name, self.description, self.input_schema, self.strict)


class DocumentSource(Shape):
    type: Literal["text", "content", "base64", "url", "file"]
    data: str = ""
    content: Content = Field(default_factory=list)


class Document(Part):
    source: DocumentSource
    title: str = ""
    context: str = ""

    def as_text(self) -> str:
        bodies = {"text": self.source.data, "content": text_of(self.source.content)}
        body = bodies.get(self.source.type, omitted("file"))
        return "\n".join(filter(None, (f"Document: {self.title}".strip(), self.context, body)))

    def shown(self, place: str) -> Iterator[str | Image]:
        if self.source.type != "content":
            yield self.as_text()
            return
        yield from filter(None, (f"Document: {self.title}".strip(), self.context))
        yield from shown_in(self.source.content, f"{place}.source.content")

    def is_readable(self) -> bool:
        inline = self.source.type in ("text", "content")
        return inline and all(part.is_readable() for part in self.source.content)


class SearchResult(Part):
    source: str
    title: str
    content: Content

    def as_text(self) -> str:
        return f"Search result: {self.title} ({self.source})\n{text_of(self.content)}"


class ToolReference(Part):
    tool_name: str

    def as_text(self) -> str:
        return f"The tool {self.tool_name} is now available."


class ChangedTool(Shape):
    name: str = ""
    server_name: str = ""
    definition: ToolDefinition | None = None


class ToolChange(Part):
    """The model is told in words, since a change to the prompt's tool list would lose the cache."""

    tool: ChangedTool

    def as_text(self) -> str:
        name = (self.tool.definition or self.tool).name or self.tool.server_name
        when = "now" if self.type == "tool_addition" else "no longer"
        return f"The tool {name} is {when} available."


class Compaction(Part):
    content: str | None = None

    def as_text(self) -> str | None:
        return self.content


class ThinkingBlock(Part):
    thinking: str


class ToolUse(Part):
    id: str
    name: str
    input: Json

    def call(self) -> ToolCall:
        return ToolCall(self.id, self.name, dump(self.input))


_RESULT_BLOCKS: dict[str, type[Part]] = {
    **PARTS,
    "document": Document,
    "search_result": SearchResult,
    "tool_reference": ToolReference,
}


class ToolResult(Part):
    tool_use_id: str
    content: Annotated[Many[Annotated[Part, by_type(_RESULT_BLOCKS, "text")]], AS_TEXT_PART] = (
        Field(default_factory=list)
    )
    is_error: bool = False

    def message(self, place: str) -> Message:
        result = Message("tool", tool_call_id=self.tool_use_id)
        result = result.with_parts(shown_in(self.content, f"{place}.content"))
        return result.with_parts(("Error: ", *result.parts()), "") if self.is_error else result


_BLOCKS: dict[str, type[Part]] = {
    **_RESULT_BLOCKS,
    "thinking": ThinkingBlock,
    "tool_use": ToolUse,
    "tool_result": ToolResult,
    "tool_addition": ToolChange,
    "tool_removal": ToolChange,
    "compaction": Compaction,
    **dict.fromkeys(_SKIPPED, Part),
}
Blocks = Annotated[Many[Annotated[Part, by_type(_BLOCKS)]], AS_TEXT_PART]
