"""A conversation in the one form that every API translates to."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

Role = Literal["system", "user", "assistant", "tool"]
Effort = Literal["minimal", "low", "medium", "high", "xhigh", "max"]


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
