"""What a template accepts, learned at load by rendering made-up chats."""

import re
from dataclasses import dataclass

from ds4.chat.discovery import probes
from ds4.chat.discovery.tools import ToolCapabilities, learn_tools
from ds4.chat.output.thinking import Thinker
from ds4.chat.prompt.template import Template
from ds4.chat.tokenizer import Tokenizer


@dataclass(frozen=True, kw_only=True)
class TemplateCapabilities:
    """What a template accepts and writes. `prompt/roles.py` fits each conversation to it."""

    system: bool
    """A leading system message is rendered."""
    late_system: bool
    """A system message after a user's is rendered in its place."""
    alternates: bool
    """User and assistant must take turns."""
    reasoning_in_parts: bool
    """Reasoning is taken as a part of the content, and not as a field of the message."""
    tools: ToolCapabilities
    answer_lead: str
    """A word between the template's prompt and each answer, such as Functionary's "all"."""
    ending: str
    """What follows an answer that ends the chat."""
    sample: str
    """A rendered chat that shows the template's markers."""


def learn_capabilities(
    template: Template, tokenizer: Tokenizer, thinker: Thinker
) -> TemplateCapabilities:
    user, answer, follow_up = probes.user(), probes.assistant(), probes.user(probes.FOLLOW_UP)
    late = template.probe([probes.system("Early"), user, answer, probes.system(), follow_up])
    turn = template.probe([user, answer], open_reply=False)
    return TemplateCapabilities(
        system=probes.RULES in template.probe([probes.system(), user]),
        late_system=probes.in_order(late, probes.ANSWER, probes.RULES, probes.FOLLOW_UP),
        alternates=not template.probe([user, follow_up]),
        reasoning_in_parts=probes.THOUGHT not in turn and bool(probes.turn_in_parts(template)),
        tools=learn_tools(template, tokenizer, thinker),
        answer_lead="" if thinker.thinks else _answer_lead(template),
        ending=turn.partition(probes.ANSWER)[2],
        sample=late + turn + template.probe([probes.system(), user], [probes.TOOL]),
    )


def _answer_lead(template: Template) -> str:
    prompt = template.probe([probes.user()])
    turn = template.probe([probes.user(), {"role": "assistant", "content": probes.ANSWER}])
    lead = re.match(rf"{re.escape(prompt)}(\w+\n){probes.ANSWER}", turn)
    return lead[1] if prompt and lead else ""
