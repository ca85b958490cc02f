"""A chat completion request, and its translation."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Annotated, ClassVar, Literal, Self

from pydantic import Field, model_validator

from ds4.chat.conversation import Chat, Message, Thinking, ToolChoice
from ds4.server.common.content import (
    Content,
    refuse_new_attachments,
    shown_in,
    text_of,
    unreadable_in,
)
from ds4.server.common.sampling import Alternatives
from ds4.server.common.shapes import (
    AS_TYPE,
    Many,
    Messages,
    Name,
    Shape,
    Tools,
    refuse,
)
from ds4.server.common.tools import Call, Format, FunctionTool
from ds4.server.http.wire import Json
from ds4.server.openai.choices import ChoicesBody
from ds4.service.requests import ChatRequest


class ChatMessage(Shape):
    unsupported: ClassVar[Mapping[str, Sequence[object]]] = {"audio": (), "function_call": ()}

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Content = Field(default_factory=list)
    name: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    thinking: str | None = None
    tool_calls: Many[Call] = Field(default_factory=list)
    tool_call_id: str | None = None

    @model_validator(mode="after")
    def _has_content(self) -> Self:
        if self.role not in ("assistant", "tool"):
            self.require("content")
        return self

    @property
    def from_user(self) -> bool:
        return self.role == "user"

    def attachments(self) -> Iterable[tuple[str, str]]:
        return unreadable_in(self.content)

    def message(self, place: str) -> Message:
        return Message(
            "system" if self.role == "developer" else self.role,
            "",
            self.reasoning_content or self.reasoning or self.thinking,
            tuple(call.call() for call in self.tool_calls),
            self.tool_call_id,
            self.name,
        ).with_parts(shown_in(self.content, f"{place}.content"))


class Named(Shape):
    name: Name


class NamedTool(Shape):
    function: Named


class AllowedTools(Shape):
    mode: Literal["auto", "required"] = "auto"
    tools: Tools[NamedTool]


class ToolChoiceField(Shape):
    type: Literal["auto", "none", "required", "function", "allowed_tools"]
    function: Named | None = None
    allowed_tools: AllowedTools | None = None

    @model_validator(mode="after")
    def _is_complete(self) -> Self:
        if self.type in ("function", "allowed_tools"):
            self.require(self.type)
        return self

    def choice(self, parallel: bool) -> ToolChoice:
        if self.type == "function":
            return ToolChoice("required", self.function.name if self.function else None, parallel)
        if self.type == "allowed_tools":
            mode = self.allowed_tools.mode if self.allowed_tools else "auto"
            return ToolChoice(mode, parallel=parallel)
        return ToolChoice(self.type, parallel=parallel)

    def allows(self, name: str) -> bool:
        allowed = self.allowed_tools
        return allowed is None or any(tool.function.name == name for tool in allowed.tools)


class ResponseFormat(Format):
    json_schema: Format | None = None

    @model_validator(mode="after")
    def _has_schema(self) -> Self:
        if self.type == "json_schema" and self.given_schema is None:
            self.require("json_schema")
        return self

    def answer_schema(self) -> Json | None:
        nested = self.json_schema.given_schema if self.json_schema else None
        return super().answer_schema() if nested is None or self.type == "text" else nested


class Prediction(Shape):
    type: Literal["content"] = "content"
    content: Content


class ChatBody(ChoicesBody):
    unsupported: ClassVar[Mapping[str, Sequence[object]]] = {
        **ChoicesBody.unsupported,
        "audio": (),
        "chat_template": (),
        "echo": (False,),
        "function_call": ("none", "auto"),
        "functions": ([],),
        "modalities": ([], ["text"]),
        "web_search_options": (),
    }

    messages: Annotated[Messages[ChatMessage], Field(min_length=1)]
    tools: Tools[FunctionTool] = Field(default_factory=list)
    tool_choice: Annotated[ToolChoiceField, AS_TYPE] = ToolChoiceField(type="auto")
    parallel_tool_calls: bool = True
    response_format: ResponseFormat = ResponseFormat()
    logprobs: bool = False
    top_logprobs: Alternatives = 0
    chat_template_kwargs: Json = Field(default_factory=dict)
    continue_final_message: bool | None = None
    add_generation_prompt: bool = False
    prediction: Prediction | None = None

    @model_validator(mode="after")
    def _can_be_honoured(self) -> Self:
        refuse_new_attachments("messages", self.messages)
        if self.top_logprobs and not self.logprobs:
            raise refuse("top_logprobs", "needs logprobs to be true")
        return self

    def request(self, thinking: Thinking) -> ChatRequest:
        messages = tuple(each.message(f"messages[{n}]") for n, each in enumerate(self.messages))
        functions = (tool.function for tool in self.tools)
        continues = self.continue_final_message
        if continues is None and self.add_generation_prompt:
            continues = False
        chat = Chat(
            messages,
            tools=tuple(f.tool() for f in functions if self.tool_choice.allows(f.name)),
            tool_choice=self.tool_choice.choice(self.parallel_tool_calls),
            thinking=thinking,
            schema=self.response_format.answer_schema(),
            strict_schema=(self.response_format.json_schema or self.response_format).strict,
            template_options=self.chat_template_kwargs,
            continue_last=continues,
        )
        logprobs = self.top_logprobs if self.logprobs else None
        generation = self.build_generation(self.max_tokens, self.stop, logprobs, self.n)
        predicted = text_of(self.prediction.content, "") if self.prediction else ""
        return ChatRequest(chat, replace(generation, prediction=predicted))
