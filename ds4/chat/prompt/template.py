"""Runs a model's chat template."""

import json
import logging
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from datetime import datetime
from itertools import islice
from pathlib import Path
from typing import Any

from ds4.cancellation import AbandonedError, check_cancelled
from ds4.chat.encoding.limits import MAX_CHARACTERS
from ds4.chat.prompt.sandbox import Assignable, compile_templates
from ds4.chat.tokenizer import Tokenizer
from ds4.errors import ModelError, RequestError
from ds4.prompt_file import read_prompt

logger = logging.getLogger(__name__)

Entry = dict[str, Any]
"""A message or a tool, as templates take it."""

CHATML_END = "<|im_end|>"
_CHATML = (
    "{% for message in messages %}"
    "<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n"
    "{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_CHUNKS_AT_ONCE = 32
_PROBE_TIME = datetime(2026, 1, 1)


class TemplateRefusalError(RequestError):
    """The template raised an exception on a chat."""


class Template:
    """Renders entries, in whichever form the template needs to write all of their text."""

    def __init__(self, tokenizer: Tokenizer, source: str | None = None) -> None:
        """`source` replaces the model's own template.

        Raises a ModelError if the template is broken or leaves out the user's text.
        """
        self._renderer = tokenizer.renderer if source is None else None
        self._named = tokenizer.named
        found = tokenizer.templates if source is None else {"default": source}
        sources = {name: text.removeprefix("\ufeff") for name, text in found.items()}
        self.is_fallback = not sources and self._renderer is None
        if self.is_fallback:
            logger.warning("The model has no chat template, so chats use ChatML")
            sources["default"] = ("{{ bos_token }}" if tokenizer.adds_bos else "") + _CHATML
        self.source = "\n".join(sources.values())
        self._compiled = {} if self._renderer else compile_templates(sources)
        self._reads_functions = bool(re.search(r"[+~{]\s*functions\s*[-+~}]", self.source))
        self._sets_fields = bool(re.search(r"\bset\s+(message|tool)\.\w+\s*=", self.source))
        self._no_tools: list[Entry] | None = None
        self._roles_in_parts: set[str] = set()
        self._keeps_history = True
        self._learn_input_form()

    def render(
        self,
        messages: Sequence[Entry],
        tools: Sequence[Entry] = (),
        *,
        think: bool,
        now: datetime,
        open_reply: bool = True,
        options: Mapping[str, Any] | None = None,
    ) -> str:
        """Raises a TemplateRefusalError if the template raises. No argument is changed."""
        messages = list(messages if self._keeps_history else _as_one_message(messages))
        if self._roles_in_parts:
            messages = [_in_parts(m) if m["role"] in self._roles_in_parts else m for m in messages]
        if self._sets_fields:
            messages, tools = [*map(Assignable, messages)], [*map(Assignable, tools)]
        variables = {
            **(options or {}),
            "tools": list(tools) or self._no_tools,
            "add_generation_prompt": open_reply,
            "enable_thinking": think,
        }
        defaults: dict[str, Any] = {"documents": None, **self._named}
        if self._reads_functions:  # FireFunction's template takes its tools as JSON text.
            listing = json.dumps([tool["function"] for tool in tools], ensure_ascii=False, indent=4)
            defaults.update(functions=listing, datetime=now.strftime("%b %d %Y"))
        try:
            if self._renderer:
                return self._renderer(messages, **variables)
            template = self._compiled.get("tool_use" if tools else "default")
            chunks = (template or next(iter(self._compiled.values()))).generate(
                defaults | variables, messages=messages, thinking=think, strftime_now=now.strftime
            )
            return _join(chunks)
        except (AbandonedError, RequestError):
            raise
        except Exception as error:  # A template is a program, and can fail in any way.
            raise TemplateRefusalError(
                f"the model's chat template refused the conversation: {error}", "messages"
            ) from error

    def probe(
        self,
        messages: Sequence[Entry],
        tools: Sequence[Entry] = (),
        *,
        think: bool = True,
        open_reply: bool = True,
        options: Mapping[str, Any] | None = None,
    ) -> str:
        """Renders a made-up chat to learn what the template does. Empty if it is refused."""
        try:
            return self.render(
                messages,
                tools,
                think=think,
                now=_PROBE_TIME,
                open_reply=open_reply,
                options=options,
            )
        except RequestError:
            return ""

    def _learn_input_form(self) -> None:
        def chat(*roles: str) -> list[Entry]:
            return [{"role": role, "content": f"Probe{n}{role}"} for n, role in enumerate(roles)]

        if not self.probe(chat("user")):  # Some templates loop over the tools without a test.
            self._no_tools = []
            self._no_tools = [] if self.probe(chat("user")) else None

        trials = {
            "user": chat("user"),
            "system": chat("system", "user"),
            "assistant": chat("user", "assistant", "user"),
            "tool": chat("user", "assistant", "tool"),
        }
        for role, trial in trials.items():
            text = next(message["content"] for message in trial if message["role"] == role)
            if text not in self.probe(trial):
                self._roles_in_parts.add(role)
                if text not in (rendered := self.probe(trial)) or f"'{text}'" in rendered:
                    self._roles_in_parts.remove(role)

        with suppress(TemplateRefusalError):  # Then each request is told the template's reason.
            if "Probe0user" not in self.render(chat("user"), think=True, now=_PROBE_TIME):
                raise ModelError(
                    "the chat template leaves out the user's message: pass another template"
                    " with --chat-template"
                )
        history = self.probe(trials["assistant"])
        self._keeps_history = not history or all(
            m["content"] in history for m in trials["assistant"]
        )


def load_template(tokenizer: Tokenizer, file: Path | None) -> Template:
    """The model's own template, or the one in a Jinja file or a JSON file's `chat_template`."""
    if file is None:
        return Template(tokenizer)
    source = read_prompt(file)
    if file.suffix.lower() == ".json":
        try:
            source = json.loads(source)["chat_template"].removeprefix("\ufeff")
        except ValueError as error:
            raise ModelError(f"{file} is not valid JSON ({error})") from None
        except (LookupError, TypeError, AttributeError):
            raise ModelError(f'{file} is no JSON object with a "chat_template" text') from None
    try:
        return Template(tokenizer, source)
    except ModelError as error:
        raise ModelError(f"{file}: {error}") from error


def _in_parts(message: Entry) -> Entry:
    text = message["content"]
    if isinstance(text, list):
        return message
    return {**message, "content": [{"type": "text", "text": text or ""}]}


def _as_one_message(messages: Sequence[Entry]) -> Sequence[Entry]:
    """For a template that writes only part of a chat."""
    if len(messages) < 2:
        return messages
    turns = (f"{message['role'].capitalize()}: {message['content']}" for message in messages)
    return [{"role": "user", "content": "\n\n".join(turns)}]


def _join(chunks: Iterator[str]) -> str:
    """Runs a template to its end, unless its output grows too long or its client leaves."""
    parts, length = [], 0
    while batch := list(islice(chunks, _CHUNKS_AT_ONCE)):
        check_cancelled()
        parts.append("".join(batch))
        length += len(parts[-1])
        if length > MAX_CHARACTERS:
            raise RequestError(f"prompt is too long: over {MAX_CHARACTERS} characters", "messages")
    return "".join(parts)
