"""Tells a model's control tokens from its words, and finds those that close a turn."""

import re

from ds4.chat.discovery import probes
from ds4.chat.discovery.capabilities import TemplateCapabilities
from ds4.chat.output.thinking import Style
from ds4.chat.prompt.escaping import Escaper
from ds4.chat.prompt.plan import Controls
from ds4.chat.prompt.template import Template
from ds4.chat.tokenizer import Tokenizer

_BARRED = re.compile("<[|｜].*[|｜]>")
_OPENS_RESULT = re.compile(r"tool.(?:response|result|output)|observation", re.IGNORECASE)
_TESTED_BY_TEMPLATES = ("<tool_response>", "</tool_response>")


def reply_markers(style: Style | None, capabilities: TemplateCapabilities) -> list[str]:
    """The markup that a model writes inside a reply."""
    markers = [style.open, style.close, style.end(may_call=False)] if style else []
    return markers + list(capabilities.tools.format.markers)


def control_spellings(
    tokenizer: Tokenizer,
    template: Template,
    style: Style | None,
    capabilities: TemplateCapabilities,
) -> set[str]:
    """The spellings of the model's control tokens.

    The tokenizer's own flag is not enough. Vendors leave many control tokens unflagged, and also
    add tokens for plain text such as HTML tags.
    """
    used = "".join([template.source, capabilities.sample, *reply_markers(style, capabilities)])
    spellings = {
        text
        for text in tokenizer.added
        if text in tokenizer.special
        or _BARRED.fullmatch(text)
        or (text in used and _is_markup(text))
    }
    # Templates search messages for these, whether or not they are tokens.
    searched = [*_TESTED_BY_TEMPLATES, *((style.open, style.close) if style else ())]
    return spellings | {text for text in searched if text in template.source}


def turn_ends(
    template: Template, escaper: Escaper, style: Style | None, capabilities: TemplateCapabilities
) -> list[str]:
    """The tokens with which the template closes an answer or a call, and that do nothing else."""
    ends = []
    if first := escaper.any_control.match(capabilities.ending.lstrip()):
        ends.append(first[0])
    ending = capabilities.tools.ending.rstrip()
    inside = "".join(capabilities.tools.format.markers)
    # A template may add the tokenizer's end token after the one that the model writes.
    ends += [text for text in escaper.any_control.findall(ending) if text not in inside][:1]

    # The token nearest before a message's text opens that message.
    chat = template.probe([probes.user(), probes.assistant(), probes.user(probes.FOLLOW_UP)])
    openers = [
        control
        for text in (probes.QUESTION, probes.ANSWER)
        for control in escaper.any_control.findall(chat.partition(text)[0])[-1:]
    ]
    # A default system message can end right before a header that is plain text.
    if len(set(escaper.any_control.findall(chat))) == 1:
        openers = []
    inside = "".join(reply_markers(style, capabilities))
    return [end for end in ends if end not in inside and end not in openers]


def find_controls(
    template: Template, escaper: Escaper, style: Style | None, capabilities: TemplateCapabilities
) -> Controls:
    """Sorts the control tokens that are no part of a reply's own markup.

    Tokens that could be ordinary text are left out: short ones such as `<s>`, and tags such as
    `<filename>` that the template does not use.
    """
    used = template.source + capabilities.sample
    inside = "".join(reply_markers(style, capabilities))
    foreign = {
        text
        for text in escaper.spellings
        if len(text) > 4 and text not in inside
        if _BARRED.fullmatch(text) or (_is_markup(text) and text in used)
    }
    chat = template.probe([probes.user(), probes.assistant(), probes.user(probes.FOLLOW_UP)])
    before_answer, _, rest = chat.partition(probes.QUESTION)[2].partition(probes.ANSWER)
    prompt_end = template.probe([probes.user()]).partition(probes.QUESTION)[2]
    between_turns = prompt_end + rest.partition(probes.FOLLOW_UP)[0]
    new_turn = {
        text
        for text in foreign
        if text in between_turns or _OPENS_RESULT.search(text)
        # The model itself writes what stands before its answer and is not in its prompt.
        if text in prompt_end or text not in before_answer
    }
    header = prompt_end.partition(style.open)[0].strip() if style else prompt_end.strip()
    closing = escaper.any_control.match(header)
    return Controls(
        new_turn=frozenset(new_turn),
        others=frozenset(foreign - new_turn),
        header=header[closing.end() :].strip() if closing else "",
    )


def _is_markup(text: str) -> bool:
    return text[0] in "<[｜" and text[-1] in ">]｜"
