"""Renders one chat, and the chats that may follow it, as escaped text."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import datetime
from itertools import takewhile

from ds4.chat.conversation import Chat, Message, Tool
from ds4.chat.discovery.capabilities import TemplateCapabilities
from ds4.chat.images.placement import ChatImages, ImageFormat
from ds4.chat.output.thinking import Thinker
from ds4.chat.prompt.entries import Entries, insert_texts, tool_entry
from ds4.chat.prompt.escaping import Escaper
from ds4.chat.prompt.plan import Start
from ds4.chat.prompt.repairs import Repairs
from ds4.chat.prompt.replay import CallMemory, splice
from ds4.chat.prompt.roles import split_inline_reasoning
from ds4.chat.prompt.template import Entry, Template, TemplateRefusalError
from ds4.errors import RequestError

_RESERVED_OPTIONS = ("messages", "conversation", "tools", "chat_template", "tokenize")
_SET_BY_DS4 = ("thinking", "enable_thinking", "reasoning_effort", "add_generation_prompt")
_CONTINUE_HERE = "ContinueHere"


@dataclass(frozen=True)
class Opening:
    """A whole prompt, and where in the reply it ends."""

    text: str
    start: Start
    open_thought: str = ""
    written: Message | None = None
    """The client's own start of the reply."""

    @property
    def written_text(self) -> str:
        """The client's text of the thought or the answer in which the prompt ends."""
        if self.written is None:
            return ""
        return (self.written.reasoning or "") if self.start == "thinking" else self.written.content


@dataclass(frozen=True)
class Renderer:
    """The parts of a model's chat format that every rendering uses."""

    template: Template
    thinker: Thinker
    capabilities: TemplateCapabilities
    repairs: Repairs
    escaper: Escaper
    memory: CallMemory
    call_token: int | None
    """The token that begins every tool call, if there is one."""
    call_ending: str
    """What a model writes between the last value of its last call and its stop token."""
    images: ImageFormat | None
    """None if the model cannot see."""


class Rendering:
    """One chat, escaped and arranged once for all the texts that are rendered from it."""

    def __init__(
        self,
        renderer: Renderer,
        chat: Chat,
        *,
        think: bool,
        now: datetime,
        predicting: bool = False,
    ) -> None:
        """`think` is the default for a chat that does not say. Nothing is rendered yet.

        With `predicting`, the chat ends with a reply, and only what follows that is rendered.
        """
        _check(chat)
        self._renderer, self._now = renderer, now
        thinker, wish = renderer.thinker, chat.thinking
        self.think = (think if wish.enabled is None else wish.enabled) and wish.budget != 0
        self.opens_thought = bool(
            wish.enabled and self.think and thinker.thinks and not thinker.prompt_opener
        )
        """The request asked for thinking, and the template leaves it to the model to begin."""

        # Tools that may not be called stay in the prompt where they can, to keep it cached.
        forbidden = chat.tool_choice.mode == "none"
        self.tools = () if forbidden and renderer.call_token is None else chat.tools
        self.may_call = bool(chat.tools) and not forbidden
        self.banned_token = renderer.call_token if self.tools and forbidden else None

        self.options = {
            name: value for name, value in chat.template_options.items() if name not in _SET_BY_DS4
        }
        """The request's own template variables."""
        self._options = renderer.escaper.escape_all(self.options)
        effort = wish.effort if self.think or thinker.has_switch else "minimal"
        if effort and effort in thinker.efforts:
            self._options["reasoning_effort"] = thinker.efforts[effort]

        self.images = ChatImages(renderer.images)
        messages = list(map(self.images.marked, chat.messages))
        if thinker.style:
            messages = [split_inline_reasoning(message, thinker.style) for message in messages]
        self.written = messages.pop() if chat.continue_last else None
        """The client's own start of the reply."""
        self.has_system = chat.messages[0].role == "system"
        last = chat.messages[-1]
        user_last = not last.tool_calls if predicting else last.role in ("user", "system")
        self._attempts = renderer.repairs.attempts(messages, self.tools, user_last=user_last)
        self._adopt(*next(self._attempts))

    def opening(self) -> Opening:
        """The prompt. It takes one run of the template."""
        style, written = self._renderer.thinker.style, self.written
        if written and written.content:
            # The text goes in afterwards, so that the template cannot trim its end.
            turn = [replace(written, content=_CONTINUE_HERE)]
            text, found, _ = self._render(turn, open_reply=False).rpartition(_CONTINUE_HERE)
            if not found:
                raise RequestError("the model's chat template cannot continue a reply", "messages")
            return Opening(text + self._escape(written.content), "answering", written=written)

        text = self._render([]) + self._renderer.capabilities.answer_lead
        if style is None:
            return Opening(text, "fresh")
        is_open = text.rstrip().endswith(style.open)
        if written and written.reasoning:
            if (off := text.rfind(style.open)) >= 0 and text.rstrip().endswith(style.close):
                text = text[:off]
            text += ("" if is_open else style.open) + self._escape(written.reasoning)
            return Opening(text, "thinking", written=written)
        thinker = self._renderer.thinker
        if not self.think and (is_open or (thinker.thinks and not thinker.has_switch)):
            if not text.rstrip().endswith(style.close):
                text += ("" if is_open else style.open) + style.end(may_call=self.may_call)
            in_answer = bool(style.answer_header) and not self.may_call
            return Opening(text, "answering" if in_answer else "fresh")
        if is_open:
            return Opening(text, "thinking", text[text.rfind(style.open) :])
        if self.opens_thought and not text.rstrip().endswith(style.close):
            # A model that puts its closing marker on a new line does the same with its thought.
            opener = style.open + "\n" * style.closing.startswith("\n")
            return Opening(text + opener, "thinking", opener)
        return Opening(text, "fresh")

    @property
    def first_text(self) -> str:
        """The escaped text of the first message that is not the system's."""
        texts = (entry["content"] for entry in self._history if entry["role"] != "system")
        text = next(texts, "")
        return self.images.expand(text) if isinstance(text, str) else ""

    def open_steps(self) -> list[bool]:
        """For each turn with calls since the user's last message, whether it has reasoning."""
        recent = takewhile(lambda message: message.role != "user", reversed(self.messages))
        # Where a template has no place for a turn's text beside its calls, it joins the reasoning.
        tools = self._renderer.capabilities.tools
        text_is_reasoning = tools.reasoning_with_calls and not tools.text_with_calls
        return [
            bool(turn.reasoning or (text_is_reasoning and turn.content))
            for turn in recent
            if turn.tool_calls
        ]

    def followed_by(self, *messages: Message) -> str:
        """The prompt of this chat with more messages."""
        return self._render(messages)

    def restarted_with(self, message: Message) -> str:
        """Another chat with the same system message and tools."""
        system = [entry for entry in self._history[:1] if entry["role"] == "system"]
        entries = [*system, *self._entries([message])]
        return self.images.expand(self._run_template(entries, open_reply=True))

    def _adopt(self, messages: list[Message], tools: Sequence[Tool]) -> None:
        self.messages = messages
        self._tools = self._renderer.escaper.escape_all([tool_entry(tool) for tool in tools])
        self._convert(self._renderer.memory)

    def _convert(self, memory: CallMemory | None) -> None:
        entries = self._converter = Entries(
            self._renderer.capabilities, self._renderer.escaper, memory
        )
        self._history, self._replays = entries.convert(self.messages), entries.replays

    def _entries(self, messages: Sequence[Message]) -> list[Entry]:
        return self._converter.sequel().convert(messages)

    def _escape(self, text: str) -> str:
        return self.images.expand(self._renderer.escaper.escape(text))

    def _render(self, more: Sequence[Message], *, open_reply: bool = True) -> str:
        """The first text that is rendered decides on the repairs, and later ones keep to them."""
        attempts, self._attempts = self._attempts, iter(())
        try:
            return self.images.expand(self._render_as_it_is(more, open_reply=open_reply))
        except TemplateRefusalError:
            for attempt in attempts:
                self._adopt(*attempt)
                with suppress(TemplateRefusalError):
                    return self.images.expand(self._render_as_it_is(more, open_reply=open_reply))
            raise

    def _render_as_it_is(self, more: Sequence[Message], *, open_reply: bool) -> str:
        renderer = self._renderer
        format = renderer.capabilities.tools.format
        text = self._run_template(self._history + self._entries(more), open_reply=open_reply)
        text = insert_texts(text, self._converter.lost_texts, format)
        if not self._replays:
            return text
        opener = renderer.thinker.style.open if renderer.thinker.style else ""
        if spliced := splice(text, self._replays, format, renderer.call_ending, opener):
            return spliced
        self._convert(None)  # The calls are written by the template after all.
        return self._render_as_it_is(more, open_reply=open_reply)

    def _run_template(self, entries: list[Entry], *, open_reply: bool) -> str:
        adapter = self._renderer.capabilities.tools.adapter
        entries, tools = adapter.adapt(entries, self._tools, think=self.think)
        text = self._renderer.template.render(
            self.images.as_parts(entries),
            tools,
            think=self.think,
            now=self._now,
            open_reply=open_reply,
            options=self._options,
        )
        return adapter.restore(text)


def _check(chat: Chat) -> None:
    choice = chat.tool_choice
    if not chat.messages:
        raise RequestError("messages must not be empty", "messages")
    if choice.mode == "required" and not chat.tools:
        raise RequestError("tool_choice asks for a call, but there are no tools", "tool_choice")
    if choice.name is not None and all(tool.name != choice.name for tool in chat.tools):
        raise RequestError(f"tool_choice names {choice.name!r}, which is no tool", "tool_choice")
    if chat.continue_last and choice.mode == "required":
        raise RequestError("a continued reply cannot be forced to call a tool", "tool_choice")
    for name in _RESERVED_OPTIONS:
        if name in chat.template_options:
            raise RequestError(f"chat_template_kwargs cannot set {name}", "chat_template_kwargs")
