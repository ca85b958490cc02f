"""A chat completion request, and its translation."""

from dataclasses import replace
from typing import Annotated, ClassVar, Literal, Self

from pydantic import Field, field_validator, model_validator

from ds4.chat.conversation import Chat, Message, Thinking, Tool, ToolCall, ToolChoice
from ds4.server.common.content import NO_NEW_ATTACHMENTS, Authored, Content, shown_in, text_of
from ds4.server.common.sampling import Alternatives
from ds4.server.common.shapes import AS_TYPE, Many, Messages, Name, Shape, Tools, refuse
from ds4.server.common.tools import CalledFunction, Custom, Format, Function
from ds4.server.http.wire import Json, dump
from ds4.server.openai.choices import ChoicesBody
from ds4.service.requests import ChatRequest


class Typed(Shape):
    """Its details are in the field that its `type` names."""

    type: Literal["function", "custom"] = "function"

    @model_validator(mode="before")
    @classmethod
    def _without_the_other(cls, data: object) -> object:
        if not isinstance(data, dict):
            return data
        return data | {"function" if data.get("type") == "custom" else "custom": None}

    @model_validator(mode="after")
    def _has_details(self) -> Self:
        self.require(self.type)
        return self

    @property
    def name(self) -> str:
        return str(getattr(self, self.type).name)


class ChatTool(Typed):
    function: Function | None = None
    custom: Custom | None = None

    def tool(self) -> Tool:
        details: Function | Custom = getattr(self, self.type)
        return details.tool()


class CalledCustom(Shape):
    name: str
    input: str

    @property
    def arguments(self) -> str:
        return dump({"input": self.input})


class ChatCall(Typed):
    id: str = ""
    function: CalledFunction | None = None
    custom: CalledCustom | None = None

    @field_validator("type", mode="before")
    @classmethod
    def _any_other_is_a_function(cls, given: object) -> object:
        """Clients that join a stream's pieces send types such as "functionfunction"."""
        return given if given == "custom" else "function"

    def call(self) -> ToolCall:
        return ToolCall(self.id, self.name, getattr(self, self.type).arguments)


class ChatMessage(Authored):
    unsupported: ClassVar = {"audio": (), "function_call": ()}

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Content = Field(default_factory=list)
    name: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    thinking: str | None = None
    tool_calls: Many[ChatCall] = Field(default_factory=list)
    tool_call_id: str | None = None

    @model_validator(mode="after")
    def _has_content(self) -> Self:
        if self.role not in ("assistant", "tool"):
            self.require("content")
        return self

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


class NamedTool(Typed):
    function: Named | None = None
    custom: Named | None = None


class AllowedTools(Shape):
    mode: Literal["auto", "required"] = "auto"
    tools: Tools[NamedTool]


class ToolChoiceField(Shape):
    type: Literal["auto", "none", "required", "function", "custom", "allowed_tools"]
    function: Named | None = None
    custom: Named | None = None
    allowed_tools: AllowedTools | None = None

    @model_validator(mode="after")
    def _is_complete(self) -> Self:
        if self.type in ("function", "custom", "allowed_tools"):
            self.require(self.type)
        return self

    def choice(self, parallel: bool) -> ToolChoice:
        if self.type == "function" or self.type == "custom":
            return ToolChoice("required", getattr(self, self.type).name, parallel)
        if self.type == "allowed_tools":
            mode = self.allowed_tools.mode if self.allowed_tools else "auto"
            return ToolChoice(mode, parallel=parallel)
        return ToolChoice(self.type, parallel=parallel)

    def allows(self, name: str) -> bool:
        allowed = self.allowed_tools
        return allowed is None or any(tool.name == name for tool in allowed.tools)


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
    unsupported: ClassVar = {
        **ChoicesBody.unsupported,
        "audio": (),
        "chat_template": (),
        "echo": (False,),
        "function_call": ("none", "auto"),
        "functions": ([],),
        "modalities": ([], ["text"]),
        "web_search_options": (),
    }

    messages: Annotated[Messages[ChatMessage], Field(min_length=1), NO_NEW_ATTACHMENTS]
    tools: Tools[ChatTool] = Field(default_factory=list)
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
        if self.top_logprobs and not self.logprobs:
            raise refuse("top_logprobs", "needs logprobs to be true")
        return self

    def request(self, thinking: Thinking) -> ChatRequest:
        messages = tuple(each.message(f"messages[{n}]") for n, each in enumerate(self.messages))
        continues = self.continue_final_message
        if continues is None and self.add_generation_prompt:
            continues = False
        chat = Chat(
            messages,
            tools=tuple(each.tool() for each in self.tools if self.tool_choice.allows(each.name)),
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
