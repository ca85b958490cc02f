"""A Messages request, and its translation."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated, ClassVar, Literal, Self

from pydantic import Field, model_validator

from ds4.chat.conversation import Chat, Message, Thinking, Tool, ToolCall, ToolChoice
from ds4.chat.prompt.switches import read_thinking
from ds4.server.common.sampling import SamplingFields
from ds4.server.common.shapes import (
    AS_TEXT_PART,
    TEXT_ONLY,
    Content,
    Limit,
    Many,
    Messages,
    Name,
    Shape,
    StopList,
    Tools,
    is_unfinished,
    refuse,
    text_of,
)
from ds4.server.common.tools import Format
from ds4.server.http.wire import Json, dump

# Claude Code varies this line from request to request, which would defeat the cache.
_BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:.*\n*")
_BLOCK_FIELDS = {
    "text": ("text",),
    "thinking": ("thinking",),
    "redacted_thinking": (),
    "tool_use": ("id", "name", "input"),
    "tool_result": ("tool_use_id",),
}


class Block(Shape):
    type: str
    text: str = ""
    thinking: str = ""
    id: str = ""
    name: str = ""
    input: Json = Field(default_factory=dict)
    tool_use_id: str = ""
    content: Content = Field(default_factory=list)
    is_error: bool = False

    @model_validator(mode="after")
    def _is_complete(self) -> Self:
        if self.type not in _BLOCK_FIELDS:
            raise refuse("type", f"cannot take {self.type!r} content: {TEXT_ONLY}")
        self.require(*_BLOCK_FIELDS[self.type])
        return self


class Turn(Shape):
    role: Literal["user", "assistant", "system"]
    content: Annotated[Many[Block], AS_TEXT_PART]

    @model_validator(mode="after")
    def _blocks_fit_role(self) -> Self:
        misplaced = "tool_result" if self.role == "assistant" else "tool_use"
        if self._blocks(misplaced):
            raise refuse("content", f"a {misplaced} block cannot have the role {self.role}")
        return self

    def messages(self) -> Iterator[Message]:
        texts = [block.text for block in self._blocks("text")]
        if self.role == "assistant":
            reasoning = "".join(block.thinking for block in self._blocks("thinking"))
            calls = (ToolCall(b.id, b.name, dump(b.input)) for b in self._blocks("tool_use"))
            yield Message("assistant", "".join(texts), reasoning or None, tuple(calls))
            return
        results = self._blocks("tool_result")
        for result in results:
            text = ("Error: " if result.is_error else "") + text_of(result.content)
            yield Message("tool", text, tool_call_id=result.tool_use_id)
        if texts or not results:
            yield Message(self.role, "\n".join(texts))

    def _blocks(self, kind: str) -> list[Block]:
        return [block for block in self.content if block.type == kind]


class ToolDefinition(Shape):
    type: str = "custom"
    name: Name
    description: str = ""
    input_schema: Json = Field(default_factory=dict)
    strict: bool = False

    @model_validator(mode="after")
    def _is_the_clients(self) -> Self:
        if self.type != "custom":
            raise refuse("type", f"the built-in tool {self.type!r} is not supported by this server")
        self.require("input_schema")
        return self


class ToolChoiceField(Shape):
    type: Literal["auto", "none", "any", "tool"]
    name: Name | None = None
    disable_parallel_tool_use: bool = False

    @model_validator(mode="after")
    def _is_complete(self) -> Self:
        if self.type == "tool":
            self.require("name")
        return self

    def choice(self) -> ToolChoice:
        parallel = not self.disable_parallel_tool_use
        if self.type == "auto" or self.type == "none":
            return ToolChoice(self.type, parallel=parallel)
        return ToolChoice("required", self.name if self.type == "tool" else None, parallel)


class OutputConfig(Shape):
    format: Format | None = None


class MessagesBody(SamplingFields):
    unsupported: ClassVar[Mapping[str, Sequence[object]]] = {
        **SamplingFields.unsupported,
        "container": (),
        "mcp_servers": ([],),
    }

    model: str = ""
    messages: Annotated[Messages[Turn], Field(min_length=1)]
    system: Content = Field(default_factory=list)
    max_tokens: Limit | None = None
    stop_sequences: StopList = Field(default_factory=list)
    stream: bool = False
    tools: Tools[ToolDefinition] = Field(default_factory=list)
    tool_choice: ToolChoiceField = ToolChoiceField(type="auto")
    output_config: OutputConfig = OutputConfig()
    output_format: Format = Format()
    chat_template_kwargs: Json = Field(default_factory=dict)

    def chat(self, thinking: Thinking) -> Chat:
        blocks = (_BILLING_LINE.sub("", part.text) for part in self.system)
        system = "\n\n".join(filter(None, blocks))
        messages = (
            *([Message("system", system)] if system else []),
            *(message for turn in self.messages for message in turn.messages()),
        )
        return Chat(
            messages,
            tools=tuple(Tool(t.name, t.description, t.input_schema, t.strict) for t in self.tools),
            tool_choice=self.tool_choice.choice(),
            thinking=thinking,
            schema=(self.output_config.format or self.output_format).answer_schema(),
            template_options=self.chat_template_kwargs,
            continue_last=is_unfinished(messages),
        )


def thinking_if_asked(raw: Json) -> Thinking:
    """Unasked thinking would use up the small limits of clients' side calls."""
    thinking = read_thinking(raw)
    return thinking if thinking.enabled else Thinking(enabled=False)
