"""Ollama's chat and generate requests, and their translation."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Annotated, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from ds4.chat.conversation import Chat, Infill, Message, Thinking
from ds4.server.common.content import placeholder, refuse_new_attachments
from ds4.server.common.sampling import Alternatives, SamplingFields
from ds4.server.common.shapes import (
    Integer,
    Many,
    Messages,
    Shape,
    Stops,
    Tools,
    expecting,
)
from ds4.server.common.tools import Call, FunctionTool
from ds4.server.http.body import invalid
from ds4.server.http.wire import Json
from ds4.server.ollama.call_ids import CallIds
from ds4.service.requests import ChatRequest, CompletionRequest, Generation


class Options(SamplingFields):
    # Ollama ignores the samplers that it lacks, and its clients send values for them unasked.
    unsupported: ClassVar[Mapping[str, Sequence[object]]] = {}

    num_predict: Annotated[Integer, Field(ge=-2)] = -1
    """Below 1, it sets no limit."""
    stop: Stops = Field(default_factory=list)


class OllamaBody(Shape):
    model: str = ""
    stream: bool = True
    options: Options = Options()
    format: Annotated[Json | Literal["", "json"], expecting('"json" or a JSON schema')] = ""
    logprobs: bool = False
    top_logprobs: Alternatives = 0

    def answer_schema(self) -> Json | None:
        if isinstance(self.format, str):
            return {"type": "object"} if self.format else None
        return self.format

    def generation(self) -> Generation:
        options = self.options
        limit = options.num_predict if options.num_predict > 0 else None
        logprobs = self.top_logprobs if self.logprobs else None
        return options.build_generation(limit, options.stop, logprobs)


_ANY_CASE = BeforeValidator(lambda value: value.lower() if isinstance(value, str) else value)


class ChatMessage(Shape):
    role: Annotated[Literal["system", "developer", "user", "assistant", "tool"], _ANY_CASE]
    content: str = ""
    thinking: str | None = None
    images: Many[str] = Field(default_factory=list)
    tool_calls: Many[Call] = Field(default_factory=list)
    tool_call_id: str | None = None
    tool_name: str | None = None

    @property
    def from_user(self) -> bool:
        return self.role == "user"

    def attachments(self) -> Iterable[tuple[str, str]]:
        return [("images", "image")] if self.images else []

    def message(self) -> Message:
        return Message(
            "system" if self.role == "developer" else self.role,
            f"{placeholder('image')}\n" * len(self.images) + self.content,
            self.thinking or None,
            tuple(call.call() for call in self.tool_calls),
            self.tool_call_id,
            self.tool_name,
        )


class ChatBody(OllamaBody):
    messages: Messages[ChatMessage] = Field(default_factory=list)
    tools: Tools[FunctionTool] = Field(default_factory=list)
    truncate: bool = True

    @model_validator(mode="after")
    def _can_be_honoured(self) -> Self:
        refuse_new_attachments("messages", self.messages)
        return self

    def request(self, thinking: Thinking, ids: CallIds) -> ChatRequest:
        messages = tuple(ids.restore(message.message() for message in self.messages))
        chat = Chat(
            messages,
            tools=tuple(tool.function.tool() for tool in self.tools),
            thinking=thinking,
            schema=self.answer_schema(),
            strict_schema=False,
            truncate=self.truncate,
            continue_last=None,
        )
        return ChatRequest(chat, self.generation())


class GenerateBody(OllamaBody):
    unsupported: ClassVar[Mapping[str, Sequence[object]]] = {
        "images": ([],),
        "template": ("",),
    }

    prompt: str = ""
    system: str = ""
    suffix: str = ""
    context: Many[int] = Field(default_factory=list)
    raw: bool = False

    @property
    def is_chat(self) -> bool:
        return not (self.raw or self.suffix)

    def request(self, thinking: Thinking) -> ChatRequest | CompletionRequest:
        if self.raw:
            self._refuse_with("raw", "system", "format", "context", "suffix")
            return CompletionRequest(self.prompt, self.generation())
        if self.suffix:
            self._refuse_with("suffix", "format", "context")
            return CompletionRequest(Infill(self.prompt, self.suffix), self.generation())
        system = [Message("system", self.system)] if self.system else []
        chat = Chat(
            (*system, Message("user", self.prompt)),
            thinking=thinking,
            schema=self.answer_schema(),
            strict_schema=False,
        )
        return ChatRequest(chat, self.generation(), self.context)

    def _refuse_with(self, mode: str, *fields: str) -> None:
        for field in fields:
            if getattr(self, field) not in ("", []):
                raise invalid(field, f"cannot be used with {mode}")
