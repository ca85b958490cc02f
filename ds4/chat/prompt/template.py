"""Runs a model's chat template."""

import json
import logging
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any

import jinja2
from jinja2.runtime import LoopContext
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace
from transformers.utils.chat_template_utils import _compile_jinja_template

from ds4.chat.tokenizer import Tokenizer
from ds4.errors import ModelError, RequestError

logger = logging.getLogger(__name__)

Entry = dict[str, Any]
"""A message or a tool, as templates take it."""

CHATML_END = "<|im_end|>"
_DICT_ATTRIBUTES = frozenset(dir(dict))
_CHATML = (
    "{% for message in messages %}"
    "<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n"
    "{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


class Template:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._renderer = tokenizer.renderer
        self._named = tokenizer.named
        sources = {name: text.removeprefix("\ufeff") for name, text in tokenizer.templates.items()}
        self.is_fallback = not sources and self._renderer is None
        if self.is_fallback:
            logger.warning("The model has no chat template, so chats use ChatML")
            sources["default"] = ("{{ bos_token }}" if tokenizer.adds_bos else "") + _CHATML
        self.source = "\n".join(sources.values())
        self._compiled = {} if self._renderer else _compile(sources)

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
        variables = {
            **(options or {}),
            "tools": list(tools) or None,
            "add_generation_prompt": open_reply,
            "enable_thinking": think,
        }
        try:
            if self._renderer:
                return self._renderer(list(messages), **variables)
            template = self._compiled.get("tool_use" if tools else "default")
            return (template or next(iter(self._compiled.values()))).render(
                {"documents": None, **self._named, **variables},
                messages=list(messages),
                thinking=think,
                strftime_now=now.strftime,
            )
        except Exception as error:  # A template is a program, and can fail in any way.
            raise RequestError(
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
        """Renders a made-up chat to learn the template's ways. Empty if it is refused."""
        now = datetime(2026, 1, 1)
        try:
            return self.render(
                messages, tools, think=think, now=now, open_reply=open_reply, options=options
            )
        except RequestError:
            return ""


class _Sandbox(ImmutableSandboxedEnvironment):
    def getattr(self, obj: Any, attribute: str) -> Any:
        # Most of a render goes into vetting these look-ups, which only ever yield data.
        if type(obj) is dict and attribute in obj and attribute not in _DICT_ATTRIBUTES:
            return obj[attribute]
        if issubclass(type(obj), (Namespace, LoopContext)) and not attribute.startswith("_"):
            value = getattr(obj, attribute, None)
            if type(value) in (str, int, bool):
                return value
        return super().getattr(obj, attribute)

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        # Templates written for llama.cpp keep queues in lists.
        queues = type(obj) is list and attr in ("append", "pop")
        return queues or super().is_safe_attribute(obj, attr, value)


def _compile(sources: Mapping[str, str]) -> dict[str, jinja2.Template]:
    """Compiles in transformers' dialect. Its own renderer has no way to pass in a clock."""
    theirs = _compile_jinja_template("").environment
    sandbox = _Sandbox(
        trim_blocks=theirs.trim_blocks,
        lstrip_blocks=theirs.lstrip_blocks,
        extensions=[type(extension) for extension in theirs.extensions.values()],
    )
    sandbox.globals.update(theirs.globals)
    sandbox.filters.update(theirs.filters, from_json=json.loads)
    names = sorted(sources, key=lambda name: name != "default")
    try:
        return {name: sandbox.from_string(sources[name]) for name in names}
    except jinja2.TemplateSyntaxError as error:
        raise ModelError(f"the chat template is broken at line {error.lineno}: {error}") from error
