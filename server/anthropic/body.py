"""A Messages request, and its translation."""

import re
from collections.abc import Iterator
from typing import Annotated, ClassVar, Literal, Self, TypeVar

from pydantic import Field, model_validator

from ds4.chat.conversation import Chat, Message, Thinking, ToolChoice
from ds4.chat.switches import read_thinking
from ds4.server.anthropic.blocks import (
    Blocks,
    ThinkingBlock,
    ToolChange,
    ToolDefinition,
    ToolResult,
    ToolUse,
)
from ds4.server.common.content import (
    NO_NEW_ATTACHMENTS,
    Authored,
    Content,
    shown_in,
)
from ds4.server.common.sampling import SamplingFields
from ds4.server.common.shapes import MaxTokens, Messages, Name, Shape, StopList, Tools, refuse
from ds4.server.common.tools import Format
from ds4.server.http.wire import Json

# Claude Code varies this line from request to request, which would defeat the cache.
_BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:.*\n*")

Block = TypeVar("Block")


class Turn(Authored):
    role: Literal["user", "assistant", "system"]
    content: Blocks

    @model_validator(mode="after")
    def _blocks_fit_role(self) -> Self:
        misplaced = "tool_result" if self.role == "assistant" else "tool_use"
        if any(block.type == misplaced for block in self.content):
            raise refuse("content", f"a {misplaced} block cannot have the role {self.role}")
        return self

    def messages(self, place: str) -> Iterator[Message]:
        parts = shown_in(self.content, f"{place}.content")
        if self.role == "assistant":
            reasoning = "".join(block.thinking for block in self._blocks(ThinkingBlock))
            calls = tuple(block.call() for block in self._blocks(ToolUse))
            yield Message("assistant", "", reasoning or None, calls).with_parts(parts, "")
            return
        results = [
            block.message(f"{place}.content[{index}]")
            for index, block in enumerate(self.content)
            if isinstance(block, ToolResult)
        ]
        yield from results
        said = Message(self.role).with_parts(parts)
        if said.content or said.images or not results:
            yield said

    def added_tools(self) -> list[ToolDefinition]:
        return [each.tool.definition for each in self._blocks(ToolChange) if each.tool.definition]

    def _blocks(self, kind: type[Block]) -> list[Block]:
        return [block for block in self.content if isinstance(block, kind)]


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
    unsupported: ClassVar = {
        **SamplingFields.unsupported,
        "container": (),
        "mcp_servers": ([],),
    }

    model: str = ""
    messages: Annotated[Messages[Turn], Field(min_length=1), NO_NEW_ATTACHMENTS]
    system: Content = Field(default_factory=list)
    max_tokens: MaxTokens = None
    stop_sequences: StopList = Field(default_factory=list)
    stream: bool = False
    tools: Tools[ToolDefinition] = Field(default_factory=list)
    tool_choice: ToolChoiceField = ToolChoiceField(type="auto")
    output_config: OutputConfig = OutputConfig()
    output_format: Format = Format()
    chat_template_kwargs: Json = Field(default_factory=dict)

    def chat(self, thinking: Thinking) -> Chat:
        blocks = (
            _BILLING_LINE.sub("", part) if isinstance(part, str) else part
            for part in shown_in(self.system, "system")
        )
        system = Message("system").with_parts(filter(None, blocks), "\n\n")
        messages = (
            *([system] if system.content or system.images else []),
            *(m for n, turn in enumerate(self.messages) for m in turn.messages(f"messages[{n}]")),
        )
        added = (tool for turn in self.messages for tool in turn.added_tools())
        tools = {definition.name: definition.tool() for definition in (*self.tools, *added)}
        answer = self.output_config.format or self.output_format
        return Chat(
            messages,
            tools=tuple(tools.values()),
            tool_choice=self.tool_choice.choice(),
            thinking=thinking,
            schema=answer.answer_schema(),
            strict_schema=answer.strict,
            template_options=self.chat_template_kwargs,
            continue_last=None,
        )


def thinking_if_asked(raw: Json) -> Thinking:
    """Unasked thinking would use up the small limits of clients' side calls."""
    thinking = read_thinking(raw)
    return thinking if thinking.enabled else Thinking(enabled=False)
