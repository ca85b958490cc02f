"""A Responses request, and its translation."""

from collections.abc import Sequence
from typing import Annotated, ClassVar, Literal, Self

from pydantic import Field, model_validator

from ds4.chat.conversation import Chat, Message, Thinking
from ds4.server.common.content import NO_NEW_ATTACHMENTS
from ds4.server.common.sampling import Alternatives, SamplingFields
from ds4.server.common.shapes import (
    AS_TYPE,
    Many,
    MaxTokens,
    Messages,
    Shape,
    refuse,
    string_or_list,
)
from ds4.server.common.tools import Format
from ds4.server.http.body import invalid
from ds4.server.http.wire import Json
from ds4.server.responses.items import AnyItem, Item, messages_of
from ds4.server.responses.tools import Definitions, Offered, ToolChoiceField, offered_tools
from ds4.service.requests import ChatRequest

_AS_USER_MESSAGE = string_or_list(lambda text: {"role": "user", "content": text})
_Input = Annotated[Messages[AnyItem], _AS_USER_MESSAGE, NO_NEW_ATTACHMENTS]


class TextOptions(Shape):
    format: Format = Format()

    @model_validator(mode="after")
    def _has_schema(self) -> Self:
        if self.format.type == "json_schema" and self.format.given_schema is None:
            raise refuse("format.schema", "field required")
        return self


class ReasoningOptions(Shape):
    summary: str = "none"


class ResponsesBody(SamplingFields):
    unsupported: ClassVar = {
        **SamplingFields.unsupported,
        "background": (False,),
        "conversation": (),
        "prompt": (),
    }

    model: str = ""
    input: _Input = Field(default_factory=list)
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool = True
    stream: bool = False
    max_output_tokens: MaxTokens = None
    tools: Definitions = Field(default_factory=list)
    tool_choice: Annotated[ToolChoiceField, AS_TYPE] = ToolChoiceField(type="auto")
    parallel_tool_calls: bool = True
    text: TextOptions = TextOptions()
    reasoning: ReasoningOptions = ReasoningOptions()
    include: Many[str] = Field(default_factory=list)
    top_logprobs: Alternatives = 0
    truncation: Literal["auto", "disabled"] = "disabled"
    metadata: dict[str, str] = Field(default_factory=dict)
    chat_template_kwargs: Json = Field(default_factory=dict)

    def offered(self, items: Sequence[Item]) -> dict[str, Offered]:
        """The request's tools, and those that the conversation's items add."""
        added = (definition for item in items for definition in item.added_tools())
        return offered_tools([*self.tools, *added])

    def request(self, items: Sequence[Item], thinking: Thinking) -> ChatRequest:
        """`items` is the whole conversation, with what the store added to the input."""
        messages = messages_of(items, stored=len(items) - len(self.input))
        if self.instructions:
            messages.insert(0, Message("system", self.instructions))
        if not messages:
            raise invalid("input", "must hold at least one message")
        tools = (offered.tool for offered in self.offered(items).values())
        chat = Chat(
            tuple(messages),
            tools=tuple(tool for tool in tools if self.tool_choice.allows(tool.name)),
            tool_choice=self.tool_choice.choice(self.parallel_tool_calls),
            thinking=thinking,
            schema=self.text.format.answer_schema(),
            strict_schema=self.text.format.strict,
            truncate=self.truncation == "auto",
            template_options=self.chat_template_kwargs,
        )
        scored = self.top_logprobs or "message.output_text.logprobs" in self.include
        logprobs = self.top_logprobs if scored else None
        return ChatRequest(chat, self.build_generation(self.max_output_tokens, logprobs=logprobs))
