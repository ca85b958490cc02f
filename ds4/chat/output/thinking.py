"""How a model marks its reasoning. `discovery/thinking.py` learns this from the template."""

from collections.abc import Mapping
from dataclasses import dataclass

from ds4.chat.conversation import Effort


@dataclass(frozen=True)
class Style:
    open: str
    close: str
    closing: str = ""
    """The closing marker as the model writes it, with what surrounds it."""
    answer_header: str = ""
    """What stands between `closing` and an answer, but not a tool call."""
    answer_footer: str = ""
    """Follows an answer, and is no part of it."""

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
