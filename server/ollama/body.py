"""Ollama's chat and generate requests, and their translation."""

from collections.abc import Sequence
from typing import Annotated, ClassVar, Literal

from pydantic import BeforeValidator, Field

from ds4.chat.conversation import Chat, Image, Infill, Message, Thinking
from ds4.server.common.sampling import Alternatives, SamplingFields
from ds4.server.common.shapes import Integer, Many, Messages, Shape, Stops, Tools, expecting
from ds4.server.common.tools import Call, FunctionTool
from ds4.server.http.body import invalid
from ds4.server.http.wire import Json
from ds4.server.ollama.call_ids import CallIds
from ds4.service.requests import ChatRequest, CompletionRequest, Generation


class Options(SamplingFields):
    # Ollama ignores the samplers that it lacks, and its clients send values for them unasked.
    unsupported: ClassVar = {}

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


def _after_images(images: Sequence[str], field: str, text: str) -> list[str | Image]:
    """Ollama's images come before their message's text."""
    shown = (Image(data, f"{field}[{n}]", type_field=field) for n, data in enumerate(images))
    return [*shown, text]


class ChatMessage(Shape):
    role: Annotated[Literal["system", "developer", "user", "assistant", "tool"], _ANY_CASE]
    content: str = ""
    thinking: str | None = None
    images: Many[str] = Field(default_factory=list)
    tool_calls: Many[Call] = Field(default_factory=list)
    tool_call_id: str | None = None
    tool_name: str | None = None

    def message(self, place: str) -> Message:
        return Message(
            "system" if self.role == "developer" else self.role,
            "",
            self.thinking or None,
            tuple(call.call() for call in self.tool_calls),
            self.tool_call_id,
            self.tool_name,
        ).with_parts(_after_images(self.images, f"{place}.images", self.content))


class ChatBody(OllamaBody):
    messages: Messages[ChatMessage] = Field(default_factory=list)
    tools: Tools[FunctionTool] = Field(default_factory=list)
    truncate: bool = True

    def history(self) -> list[Message]:
        return [each.message(f"messages[{n}]") for n, each in enumerate(self.messages)]

    def request(self, thinking: Thinking, ids: CallIds) -> ChatRequest:
        messages = tuple(ids.restore(self.history()))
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
    unsupported: ClassVar = {"template": ("",)}

    prompt: str = ""
    system: str = ""
    suffix: str = ""
    images: Many[str] = Field(default_factory=list)
    context: Many[int] = Field(default_factory=list)
    raw: bool = False

    @property
    def is_chat(self) -> bool:
        return not (self.raw or self.suffix)

    def request(self, thinking: Thinking) -> ChatRequest | CompletionRequest:
        if self.raw:
            self._refuse_with("raw", "system", "format", "context", "suffix", "images")
            return CompletionRequest(self.prompt, self.generation())
        if self.suffix:
            self._refuse_with("suffix", "format", "context", "images")
            return CompletionRequest(Infill(self.prompt, self.suffix), self.generation())
        system = [Message("system", self.system)] if self.system else []
        asked = Message("user").with_parts(_after_images(self.images, "images", self.prompt))
        chat = Chat(
            (*system, asked),
            thinking=thinking,
            schema=self.answer_schema(),
            strict_schema=False,
        )
        return ChatRequest(chat, self.generation(), self.context)

    def _refuse_with(self, mode: str, *fields: str) -> None:
        for field in fields:
            if getattr(self, field) not in ("", []):
                raise invalid(field, f"cannot be used with {mode}")
