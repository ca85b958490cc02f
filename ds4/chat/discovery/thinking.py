"""Finds out whether a model thinks, with which markers, and which switches its template has."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import get_args

from ds4.chat.conversation import Effort
from ds4.chat.discovery import probes
from ds4.chat.discovery.markup import TAG, between, common_end, common_start
from ds4.chat.output.thinking import HARMONY, THINK_TAGS, Style, Thinker
from ds4.chat.prompt.template import Template
from ds4.chat.tokenizer import Tokenizer

# These are the styles whose markers cannot be paired by name, or learned from every template.
_KNOWN_STYLES = (
    HARMONY,
    Style("<|channel>thought", "<channel|>"),
    Style(
        "Here are my reasoning steps:",
        "[BEGIN FINAL RESPONSE]",
        answer_footer="[END FINAL RESPONSE]",
    ),
    Style("<|inner_prefix|>", "<|inner_suffix|>"),
    THINK_TAGS,
)
_ABOUT_THINKING = re.compile("think|thought|reason", re.IGNORECASE)
_THINKING_NAME = re.compile(
    r"(?<![a-z])(?<!no.)(?<!non.)(think(ing|er)?|reasoning|r1)(?![a-z0-9])", re.IGNORECASE
)
_OPPOSITES = (("start", "end"), ("START", "END"), ("begin", "end"), ("BEGIN", "END"))
_EFFORTS: tuple[Effort, ...] = get_args(Effort)


def find_thinker(template: Template, tokenizer: Tokenizer) -> Thinker:
    """A model thinks if its template writes a thought's markers, in a prompt or in the history.

    Code that only cuts old thoughts is no evidence, since vendors share it among models with and
    without thinking. There the model's name decides.
    """
    on, off = (template.probe([probes.user()], think=think) for think in (True, False))
    turn = _turn_with_thought(template)
    calling = probes.assistant("") | {"tool_calls": [probes.call()]}
    loop = template.probe([probes.user(), calling, probes.result()], [probes.TOOL])
    rendered = on + off + turn + between(loop, probes.QUESTION, probes.RESULT)
    plain = Thinker(efforts=_efforts(template), has_switch=on != off)

    added = tokenizer.added
    paired = list(_paired_tags(" ".join([rendered, template.source, *added])))
    for style in (*_KNOWN_STYLES, *_style_in_history(template, turn), *paired):
        if _mentions(rendered, style):
            closing = re.search(rf"(\s*{re.escape(style.close)}\s*){probes.ANSWER}", turn)
            opens = on.rstrip().endswith(style.open)
            return replace(
                plain,
                style=replace(style, closing=closing[1]) if closing else style,
                thinks=True,
                prompt_opener=on[on.rfind(style.open) :] if opens else "",
            )
    for style in (*_KNOWN_STYLES, *paired):
        in_source = _mentions(template.source, style)
        if in_source or (style.open in added and style.close in added):
            by_name = in_source and _THINKING_NAME.search(tokenizer.model_name) is not None
            return replace(plain, style=style, thinks=on != off or by_name)
    return replace(plain, has_switch=False)


def _mentions(text: str, style: Style) -> bool:
    """Harmony's closing marker ends every message, so it says nothing about thinking."""
    return style.open in text or (style is not HARMONY and style.close in text)


def _turn_with_thought(template: Template) -> str:
    """A rendered chat that ends with an answer, whose reasoning is given in a form that is kept."""
    turn = template.probe([probes.user(), probes.assistant()], open_reply=False)
    return turn if probes.THOUGHT in turn else probes.turn_in_parts(template) or turn


def _style_in_history(template: Template, turn: str) -> Iterable[Style]:
    """The markers are what a turn with a thought has around it, and an older turn lacks."""
    answer = {"role": "assistant", "content": probes.ANSWER}
    older = template.probe([probes.user(), answer, probes.user(probes.FOLLOW_UP)])
    header = between(older, probes.QUESTION, probes.ANSWER)
    before = between(turn, probes.QUESTION, probes.THOUGHT)
    after = between(turn, probes.THOUGHT, probes.ANSWER)
    prompt = template.probe([probes.user()]).partition(probes.QUESTION)[2]
    shared = common_start(common_start(before, header), prompt)
    answer_header = header.removeprefix(shared)
    if not after.endswith(answer_header):
        answer_header = common_end(after, answer_header)
    open, closing = before.removeprefix(shared), after.removesuffix(answer_header)
    if not (re.search(TAG, open) and re.search(TAG, closing)):
        return []
    marked = re.search(TAG, answer_header) is not None
    return [Style(open.strip(), closing.strip(), closing, answer_header if marked else "")]


def _paired_tags(text: str) -> Iterator[Style]:
    """Styles such as [THINK] and [/THINK], for each pair of such markers in the text."""
    tags = dict.fromkeys(filter(_ABOUT_THINKING.search, re.findall(TAG, text)))
    for tag in tags:
        closers = [re.sub(r"^\W+", r"\g<0>/", tag), *(tag.replace(*pair) for pair in _OPPOSITES)]
        yield from (Style(tag, close) for close in closers if close != tag and close in tags)


def _efforts(template: Template) -> dict[Effort, Effort]:
    """Maps each effort to the nearest one that changes the prompt. Empty if none does."""

    def render(effort: str) -> str:
        return template.probe([probes.user()], options={"reasoning_effort": effort})

    unknown = render("ProbeEffort")
    # A template that prints any word it is given gets the three usual levels.
    levels: list[Effort] = ["low", "medium", "high"]
    if "ProbeEffort" not in unknown:
        levels = [effort for effort in _EFFORTS if render(effort) not in ("", unknown)]
        if levels and unknown:  # Efforts below the lowest that it names get its default.
            levels += _EFFORTS[: _EFFORTS.index(levels[0])]

    def nearest(effort: Effort) -> Effort:
        rank = _EFFORTS.index
        return min(levels, key=lambda level: (abs(rank(level) - rank(effort)), -rank(level)))

    return {effort: nearest(effort) for effort in _EFFORTS} if levels else {}
