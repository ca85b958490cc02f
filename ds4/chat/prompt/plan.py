"""A prompt, and what it means for the reply that follows it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

from ds4.chat.conversation import Chat, Tool
from ds4.chat.grammar.constraint import Rules
from ds4.chat.output.thinking import Style
from ds4.chat.tools.base import CallFormat
from ds4.tokens import ImageRows, ModelInput

Start = Literal["fresh", "thinking", "answering"]


@dataclass(frozen=True)
class Controls:
    """A model's control tokens that have no place in a reply."""

    new_turn: frozenset[str] = frozenset()
    """Those that close a turn or open one. The reply ends there."""
    others: frozenset[str] = frozenset()
    """The rest, which are dropped."""
    header: str = ""
    """The header of the model's own turn, which is skipped if the reply starts by repeating it."""


@dataclass(frozen=True, kw_only=True)
class ReplyPlan:
    """The default is plain text."""

    start: Start = "answering"
    style: Style | None = None
    controls: Controls | None = None
    """Without them, as for `ignore_eos`, no invented turn or loop is cut short."""
    open_thought: str = ""
    """The prompt from its opening marker on, if it ends inside a thought."""
    continues: bool = False
    """The prompt ends with the client's own start of the reply."""
    written: str = ""
    """The client's text of the thought or the answer that the reply continues."""
    budget: int | None = None
    calls: CallFormat | None = None
    """None if no tool may be called."""
    tools: tuple[Tool, ...] = ()
    single_call: bool = False
    json_answer: bool = False
    rules: Rules | None = None
    end_text: str = ""
    """Ends the turn, for a template whose closing marker is no token."""


@dataclass(frozen=True)
class Prompt:
    tokens: list[int]
    spell: Callable[[], str] = field(repr=False, compare=False)
    """Makes `text`, which few requests need."""
    marks: tuple[int, ...] = ()
    """Ascending token positions where later prompts are likely to leave this one."""
    plan: ReplyPlan = field(default=ReplyPlan(), repr=False, compare=False)
    chat: Chat | None = field(default=None, repr=False, compare=False)
    """The chat as it was rendered: without dropped turns, and with `continue_last` decided."""
    may_be_finished: bool = False
    """The last message is continued by default only. If the model adds nothing, it was finished."""
    stop_ids: frozenset[int] = frozenset()
    """Tokens that end the reply, beside the model's own."""
    images: tuple[ImageRows, ...] = field(default=(), repr=False, compare=False)

    def model_input(self) -> list[int] | ModelInput:
        return ModelInput(self.tokens, images=self.images) if self.images else self.tokens

    @property
    def text(self) -> str:
        return self.spell()
