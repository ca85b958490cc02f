"""A conversation in the one form that every API translates to."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

Role = Literal["system", "user", "assistant", "tool"]
Effort = Literal["minimal", "low", "medium", "high", "xhigh", "max"]
Detail = Literal["low", "auto", "high"]


@dataclass(frozen=True, eq=False)
class Image:
    """An image as the client sent it. It is not looked at unless the model can see."""

    source: bytes | str | None = field(repr=False)
    """A file's bytes, or base64 with or without a data URL's header. None is a reference."""
    place: str
    """Names it in errors: a field of the request, or a file."""
    detail: Detail = "auto"
    type_field: str | None = None
    """The field to blame if the model cannot see, if that is not `place`."""


def omitted(medium: str) -> str:
    """What the model reads in place of an attachment that it cannot take."""
    return f"[{medium} omitted: this model reads only text]"


@dataclass(frozen=True)
class ToolCall:
    id: str
    name: str
    arguments: str
    """JSON text. It is incomplete if a token limit cut the call."""


@dataclass(frozen=True)
class Message:
    role: Role
    content: str = ""
    reasoning: str | None = None
    tool_calls: tuple[ToolCall, ...] = ()
    tool_call_id: str | None = None
    name: str | None = None
    images: tuple[tuple[int, Image], ...] = ()
    """Each image in order, with its offset in `content`."""

    def with_parts(self, parts: Iterable[str | Image], separator: str = "\n") -> "Message":
        """A copy with this content. `separator` goes between two texts, and not beside an image."""
        texts: list[str] = []
        images: list[tuple[int, Image]] = []
        length, gap = 0, ""
        for part in parts:
            if isinstance(part, Image):
                images.append((length, part))
                gap = ""
            else:
                texts += [gap, part]
                length += len(gap) + len(part)
                gap = separator
        return replace(self, content="".join(texts), images=tuple(images))

    def parts(self) -> Iterator[str | Image]:
        """The images and the texts between them, in order. No text is empty."""
        start = 0
        for offset, image in self.images:
            yield from filter(None, (self.content[start:offset], image))
            start = offset
        yield from filter(None, [self.content[start:]])


@dataclass(frozen=True)
class InputGrammar:
    syntax: Literal["lark", "regex"]
    definition: str


@dataclass(frozen=True)
class Tool:
    name: str
    description: str = ""
    parameters: Mapping[str, Any] = field(default_factory=dict)
    strict: bool = False
    grammar: InputGrammar | None = None
    """For a tool whose one parameter is the string `input`: what that string must fit."""


@dataclass(frozen=True)
class ToolChoice:
    mode: Literal["auto", "none", "required"] = "auto"
    name: str | None = None
    """With mode "required": the one tool that must be called."""
    parallel: bool = True


@dataclass(frozen=True)
class Thinking:
    enabled: bool | None = None
    """None is the server's default."""
    effort: Effort | None = None
    budget: int | None = None
    """The most reasoning tokens. None is unlimited."""


@dataclass(frozen=True)
class Chat:
    messages: tuple[Message, ...]
    tools: tuple[Tool, ...] = ()
    tool_choice: ToolChoice = ToolChoice()
    thinking: Thinking = Thinking()
    schema: Mapping[str, Any] | None = None
    """A JSON schema that the answer must fit. {"type": "object"} asks for any object."""
    strict_schema: bool = True
    """A keyword that cannot be enforced is an error. Otherwise the rest is enforced."""
    template_options: Mapping[str, Any] = field(default_factory=dict)
    truncate: bool = False
    """Drop old turns if the prompt does not fit the context."""
    continue_last: bool | None = False
    """Whether the reply carries on from a last message that is the assistant's text.

    With None it does, unless that message turns out to be finished.
    """


@dataclass(frozen=True)
class Infill:
    """A gap in a file, for a code model to fill."""

    prefix: str
    suffix: str
    middle: str = ""
    """The start of the missing text, if the user has typed it."""
    files: tuple[tuple[str, str], ...] = ()
    """The name and text of other files that the model should see."""
