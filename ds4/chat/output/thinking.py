"""How a model marks its reasoning, and which switches its template has."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import get_args

from ds4.chat.conversation import Effort
from ds4.chat.prompt import probes
from ds4.chat.prompt.template import Template
from ds4.chat.tokenizer import Tokenizer


@dataclass(frozen=True)
class Style:
    open: str
    close: str
    closing: str = ""
    """The closing marker as the model writes it, with what surrounds it."""
    answer_header: str = ""
    """What stands between `closing` and an answer, but not a tool call."""

    def end(self, *, may_call: bool) -> str:
        """The text that ends a thought."""
        return (self.closing or self.close) + ("" if may_call else self.answer_header)


THINK_TAGS = Style("<think>", "</think>", "\n</think>\n\n")
HARMONY = Style(
    "<|channel|>analysis<|message|>",
    "<|end|>",
    "<|end|><|start|>assistant",
    "<|channel|>final<|message|>",
)
_STYLES = (
    HARMONY,
    Style("<|channel>thought", "<channel|>"),
    Style("[THINK]", "[/THINK]"),
    Style("<seed:think>", "</seed:think>"),
    Style("<longcat_think>", "</longcat_think>"),
    Style("<|think:start|>", "<|think:end|>"),
    THINK_TAGS,
)
_EFFORTS: tuple[Effort, ...] = get_args(Effort)


@dataclass(frozen=True, kw_only=True)
class Thinker:
    style: Style | None = None
    """Also set if only the vocabulary has the markers, in case the model uses them."""
    thinks: bool = False
    has_switch: bool = False
    prompt_opener: str = ""
    """The end of a prompt that opens the thought itself, from the opening marker on."""
    efforts: Mapping[Effort, Effort]
    """The template's nearest level for each effort. Empty if it has no levels."""

    @property
    def summary(self) -> str:
        """One line for the user."""
        if not (self.thinks and self.style):
            return "no"
        return f"yes, between {self.style.open} and {self.style.close}"


def find_thinker(template: Template, tokenizer: Tokenizer) -> Thinker:
    on, off = (template.probe([probes.user()], think=think) for think in (True, False))
    turn = template.probe([probes.user(), probes.assistant()], open_reply=False)
    efforts = _efforts(template)
    text = "".join((template.source, on, off, turn))
    for style in _STYLES:
        # Some templates name only the closing marker, to cut reasoning from the history.
        if style.open in text or (style is not HARMONY and style.close in text):
            written = re.search(rf"(\s*{re.escape(style.close)}\s*){probes.ANSWER}", turn)
            learned = replace(style, closing=written[1]) if written else style
            opener = on[on.rfind(style.open) :] if on.rstrip().endswith(style.open) else ""
            return Thinker(
                style=learned,
                thinks=True,
                has_switch=on != off,
                prompt_opener=opener,
                efforts=efforts,
            )
    for style in _STYLES:
        if style.open in tokenizer.added and style.close in tokenizer.added:
            return Thinker(style=style, thinks=on != off, has_switch=on != off, efforts=efforts)
    return Thinker(efforts=efforts)


def _efforts(template: Template) -> dict[Effort, Effort]:
    def render(effort: str) -> str:
        return template.probe([probes.user()], options={"reasoning_effort": effort})

    unknown = render("ProbeEffort")
    levels: list[Effort] = ["low", "medium", "high"]  # For a template that prints any word.
    if "ProbeEffort" not in unknown:
        levels = [effort for effort in _EFFORTS if render(effort) not in ("", unknown)]
        if levels and unknown:  # Lower levels are the template's default.
            levels += _EFFORTS[: _EFFORTS.index(levels[0])]

    def nearest(effort: Effort) -> Effort:
        rank = _EFFORTS.index
        return min(levels, key=lambda level: (abs(rank(level) - rank(effort)), -rank(level)))

    return {effort: nearest(effort) for effort in _EFFORTS} if levels else {}
