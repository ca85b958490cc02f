"""All that is learned about a model's way of chatting, once, at load."""

from dataclasses import dataclass
from pathlib import Path

from ds4.chat.output.markers import control_spellings, turn_ends
from ds4.chat.output.stops import StopIds, find_stop_ids
from ds4.chat.output.thinking import Thinker, find_thinker
from ds4.chat.prompt.capabilities import TemplateCapabilities, learn_habits
from ds4.chat.prompt.escaping import Shield
from ds4.chat.prompt.template import CHATML_END, Template
from ds4.chat.tokenizer import Tokenizer


@dataclass(frozen=True, kw_only=True)
class Dialect:
    template: Template
    thinker: Thinker
    habits: TemplateCapabilities
    shield: Shield
    stop_ids: StopIds
    end_text: str
    """The ChatML fallback's closing marker, if the vocabulary has no token for it."""
    call_token: int | None
    """The token that begins every tool call, if there is one."""
    call_ending: str
    """What a model writes between the last value of its last call and its stop token."""


def learn_dialect(folder: Path, tokenizer: Tokenizer, vocabulary: int) -> Dialect:
    template = Template(tokenizer)
    thinker = find_thinker(template, tokenizer)
    habits = learn_habits(template, tokenizer)
    shield = Shield(tokenizer, control_spellings(tokenizer, template, thinker.style, habits))
    ends = turn_ends(template, shield, thinker.style, habits)
    stop_ids = find_stop_ids(folder, tokenizer, vocabulary, ends)

    call_token, call_ending = None, ""
    if habits.tools:
        format, call_ending = habits.tools.format, habits.tools.ending
        call_token = tokenizer.added.get(format.openers[0]) if format.inline else None
        for stop in stop_ids.tokens:
            call_ending = call_ending.partition(stop.text)[0] if stop.text else call_ending
    return Dialect(
        template=template,
        thinker=thinker,
        habits=habits,
        shield=shield,
        stop_ids=stop_ids,
        end_text=CHATML_END if template.is_fallback and not ends else "",
        call_token=call_token,
        call_ending=call_ending,
    )
