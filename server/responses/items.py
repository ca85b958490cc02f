"""The items of a Responses conversation, and the messages they add up to."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, Any, Literal

from pydantic import AliasChoices, Field, TypeAdapter, model_validator

from ds4.chat.conversation import Message, ToolCall
from ds4.server.common.content import Authored, Content, shown_in, text_of
from ds4.server.common.shapes import Integer, Many, Shape, by_type
from ds4.server.http.wire import Json, dump, new_id
from ds4.server.responses.builtin import LocalShellAction, PatchOperation, ShellAction
from ds4.server.responses.tools import Definition, Definitions, flat_name, offered_tools

# A history that began with OpenAI's own models holds these, from tools that ds4 does not offer.
_SKIPPED = (
    "clock_call",
    "clock_call_output",
    "code_interpreter_call",
    "computer_call",
    "computer_call_output",
    "current_time_reminder",
    "file_search_call",
    "image_generation_call",
    "mcp_approval_request",
    "mcp_approval_response",
    "mcp_call",
    "mcp_list_tools",
    "program",
    "program_output",
    "reasoning_deadline",
    "web_search_call",
)


class Item(Shape):
    """An item that the model is not shown. Subclasses have a message."""

    id: str
    listing: str
    """The item's JSON as `input_items` returns it. Its length is the item's size in the store."""

    @model_validator(mode="before")
    @classmethod
    def _add_listing(cls, given: Json) -> Json:
        item: Json = {"id": new_id("item_"), "type": "message", "status": "completed"}
        item |= {key: value for key, value in given.items() if value is not None}
        if item["type"] == "message" and isinstance(text := item.get("content"), str):
            said = {"type": "output_text", "text": text, "annotations": []}
            asked = {"type": "input_text", "text": text}
            item["content"] = [said if item.get("role") == "assistant" else asked]
        return given | {"id": item["id"], "listing": dump(item)}

    def message(self, place: str) -> Message | None:
        """`place` names the item in errors."""
        return None

    def added_tools(self) -> Sequence[Definition]:
        return ()


class ItemReference(Item):
    """Stands for the stored item with this id."""


class MessageItem(Item, Authored):
    role: Literal["system", "developer", "user", "assistant"]

    def message(self, place: str) -> Message:
        message = Message("system" if self.role == "developer" else self.role)
        return message.with_parts(shown_in(self.content, f"{place}.content"))


class ReasoningItem(Item):
    content: Content = Field(default_factory=list)
    summary: Content = Field(default_factory=list)

    def message(self, place: str) -> Message | None:
        reasoning = text_of(self.content or self.summary)
        return Message("assistant", reasoning=reasoning) if reasoning else None


def _call(call_id: str, name: str, arguments: str) -> Message:
    return Message("assistant", tool_calls=(ToolCall(call_id, name, arguments),))


class FunctionCallItem(Item):
    call_id: str
    name: str
    namespace: str | None = None
    arguments: str

    def message(self, place: str) -> Message:
        return _call(self.call_id, flat_name(self.namespace, self.name), self.arguments)


class CustomCallItem(Item):
    call_id: str
    name: str
    namespace: str | None = None
    input: str

    def message(self, place: str) -> Message:
        name = flat_name(self.namespace, self.name)
        return _call(self.call_id, name, dump({"input": self.input}))


class BuiltinCallItem(Item):
    type: str
    call_id: str
    action: Shape

    def message(self, place: str) -> Message:
        arguments = dump(self.action.model_dump(exclude_defaults=True))
        return _call(self.call_id, self.type.removesuffix("_call"), arguments)


class ShellCallItem(BuiltinCallItem):
    action: ShellAction


class LocalShellCallItem(BuiltinCallItem):
    action: LocalShellAction


class PatchCallItem(BuiltinCallItem):
    action: PatchOperation = Field(alias="operation")


class SearchCallItem(Item):
    call_id: str = ""
    """Empty if the search ran on OpenAI's servers."""
    arguments: Any = Field(default_factory=dict)

    def message(self, place: str) -> Message | None:
        return _call(self.call_id, "tool_search", dump(self.arguments)) if self.call_id else None


class ResultItem(Item):
    call_id: str
    output: Content

    def message(self, place: str) -> Message:
        result = Message("tool", tool_call_id=self.call_id)
        return result.with_parts(shown_in(self.output, f"{place}.output"))


class LocalShellResultItem(ResultItem):
    call_id: str = Field(validation_alias=AliasChoices("call_id", "id"))


class PatchResultItem(Item):
    call_id: str
    status: str
    output: str = ""

    def message(self, place: str) -> Message:
        text = f"{self.status}: {self.output}" if self.output else self.status
        return Message("tool", text, tool_call_id=self.call_id)


class Outcome(Shape):
    type: Literal["exit", "timeout"]
    exit_code: Integer = 0


class CommandOutput(Shape):
    stdout: str = ""
    stderr: str = ""
    outcome: Outcome

    def as_text(self) -> str:
        exited = self.outcome.type == "exit"
        ending = f"Exit code: {self.outcome.exit_code}" if exited else "Timed out"
        return "\n".join(filter(None, (self.stdout, self.stderr, ending)))


class ShellResultItem(Item):
    call_id: str
    output: Many[CommandOutput]

    def message(self, place: str) -> Message:
        text = "\n\n".join(command.as_text() for command in self.output)
        return Message("tool", text, tool_call_id=self.call_id)


class AddedToolsItem(Item):
    call_id: str = ""
    """Set if the tools are the result of a search that the client ran."""
    tools: Definitions

    def added_tools(self) -> Sequence[Definition]:
        return self.tools

    def message(self, place: str) -> Message | None:
        text = f"Tools found: {', '.join(offered_tools(self.tools)) or 'none'}"
        return Message("tool", text, tool_call_id=self.call_id) if self.call_id else None


_ITEMS: dict[str, type[Item]] = {
    "message": MessageItem,
    "reasoning": ReasoningItem,
    "function_call": FunctionCallItem,
    "function_call_output": ResultItem,
    "custom_tool_call": CustomCallItem,
    "custom_tool_call_output": ResultItem,
    "shell_call": ShellCallItem,
    "shell_call_output": ShellResultItem,
    "local_shell_call": LocalShellCallItem,
    "local_shell_call_output": LocalShellResultItem,
    "apply_patch_call": PatchCallItem,
    "apply_patch_call_output": PatchResultItem,
    "tool_search_call": SearchCallItem,
    "tool_search_output": AddedToolsItem,
    "additional_tools": AddedToolsItem,
    "item_reference": ItemReference,
    **dict.fromkeys(_SKIPPED, Item),
}
AnyItem = Annotated[Item, by_type(_ITEMS, "message")]
read_item = TypeAdapter[Item](AnyItem).validate_python


def messages_of(items: Sequence[Item], stored: int = 0) -> list[Message]:
    """The reasoning, text and calls of one turn come as separate items and form one message.

    The first `stored` items are from an earlier response, and the rest are the request's input.
    """
    places = [f"stored item {item.id}" for item in items[:stored]]
    places += [f"input[{index}]" for index in range(len(items) - stored)]
    messages: list[Message] = []
    for message in filter(None, (item.message(at) for item, at in zip(items, places, strict=True))):
        if messages and messages[-1].role == message.role == "assistant":
            turn = messages[-1]
            messages[-1] = replace(
                turn.with_parts((*turn.parts(), *message.parts()), ""),
                reasoning=((turn.reasoning or "") + (message.reasoning or "")) or None,
                tool_calls=turn.tool_calls + message.tool_calls,
            )
        else:
            messages.append(message)
    return messages
