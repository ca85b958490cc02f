"""The items of a Responses conversation, and the messages they add up to."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from ds4.chat.conversation import Message, ToolCall
from ds4.server.common.shapes import AS_TEXT_PART, Content, Many, Shape, TextPart, refuse, text_of
from ds4.server.http.wire import dump
from ds4.server.responses.tools import flat_name

_ITEM_FIELDS = {
    "message": ("role", "content"),
    "reasoning": (),
    "function_call": ("call_id", "name", "arguments"),
    "custom_tool_call": ("call_id", "name", "input"),
    "function_call_output": ("call_id", "output"),
    "custom_tool_call_output": ("call_id", "output"),
    "item_reference": ("id",),
}
# A history that began with another provider holds these items from its hosted tools.
_HOSTED_ITEMS = (
    "code_interpreter_call",
    "file_search_call",
    "image_generation_call",
    "mcp_call",
    "mcp_list_tools",
    "tool_search_call",
    "tool_search_output",
    "web_search_call",
)


class ItemPart(TextPart):
    text_types = (*TextPart.text_types, "reasoning_text", "summary_text")


class Item(Shape):
    type: str = "message"
    id: str = ""
    role: Literal["system", "developer", "user", "assistant"] = "user"
    content: Annotated[Many[ItemPart], AS_TEXT_PART] = Field(default_factory=list)
    summary: Many[ItemPart] = Field(default_factory=list)
    call_id: str = ""
    name: str = ""
    namespace: str | None = None
    arguments: str = ""
    input: str = ""
    output: Content = Field(default_factory=list)

    @model_validator(mode="before")
    @classmethod
    def _skip_hosted(cls, data: Any) -> Any:
        hosted = isinstance(data, dict) and data.get("type") in _HOSTED_ITEMS
        return {"type": data["type"]} if hosted else data

    @model_validator(mode="after")
    def _is_complete(self) -> Self:
        if self.type not in (*_ITEM_FIELDS, *_HOSTED_ITEMS):
            raise refuse("type", f"{self.type!r} items are not supported by this server")
        self.require(*_ITEM_FIELDS.get(self.type, ()))
        return self

    @property
    def characters(self) -> int:
        parts = (*self.content, *self.summary, *self.output)
        return sum(len(part.text) for part in parts) + len(self.arguments) + len(self.input)

    def message(self) -> Message | None:
        match self.type:
            case "message":
                role = "system" if self.role == "developer" else self.role
                return Message(role, text_of(self.content))
            case "reasoning" if reasoning := text_of(self.content or self.summary):
                return Message("assistant", reasoning=reasoning)
            case "function_call":
                return self._call(self.arguments)
            case "custom_tool_call":
                return self._call(dump({"input": self.input}))
            case "function_call_output" | "custom_tool_call_output":
                return Message("tool", text_of(self.output), tool_call_id=self.call_id)
        return None

    def _call(self, arguments: str) -> Message:
        call = ToolCall(self.call_id, flat_name(self.namespace, self.name), arguments)
        return Message("assistant", tool_calls=(call,))


def messages_of(items: Iterable[Item]) -> list[Message]:
    """The reasoning, text and calls of one turn come as separate items and form one message."""
    messages: list[Message] = []
    for message in filter(None, (item.message() for item in items)):
        if messages and messages[-1].role == message.role == "assistant":
            turn = messages[-1]
            messages[-1] = replace(
                turn,
                content=turn.content + message.content,
                reasoning=((turn.reasoning or "") + (message.reasoning or "")) or None,
                tool_calls=turn.tool_calls + message.tool_calls,
            )
        else:
            messages.append(message)
    return messages
