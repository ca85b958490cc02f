"""What a template accepts, learned at load by rendering made-up chats."""

from dataclasses import dataclass

from ds4.chat.prompt import probes
from ds4.chat.prompt.template import Entry, Template
from ds4.chat.tokenizer import Tokenizer
from ds4.chat.tools.base import CallFormat
from ds4.chat.tools.known import FORMATS
from ds4.chat.tools.library import LibraryCalls

_CALL_ID = "probe0001"


@dataclass(frozen=True, kw_only=True)
class ToolCapabilities:
    format: CallFormat
    arguments_as_text: bool
    lists_tools: bool
    lists_only_in_system: bool
    parallel: bool
    """One message can hold several calls."""
    text_with_calls: bool
    no_text: str | None
    """The content of a message that has only calls."""
    ending: str
    """What follows the last value of the last call, where that call ends the chat."""


@dataclass(frozen=True, kw_only=True)
class TemplateCapabilities:
    system: bool
    late_system: bool
    """A system message after a user's is rendered in its place."""
    alternates: bool
    """User and assistant must take turns."""
    reasoning_in_parts: bool
    tools: ToolCapabilities | None
    ending: str
    """What follows an answer that ends the chat."""
    sample: str
    """A rendered chat that shows the template's markers."""


def learn_capabilities(template: Template, tokenizer: Tokenizer) -> TemplateCapabilities:
    user, answer, follow_up = probes.user(), probes.assistant(), probes.user(probes.FOLLOW_UP)
    late = template.probe([probes.system("Early"), user, answer, probes.system(), follow_up])
    turn = template.probe([user, answer], open_reply=False)
    parts = [
        {"type": "thinking", "thinking": probes.THOUGHT},
        {"type": "text", "text": probes.ANSWER},
    ]
    in_parts = template.probe([user, {"role": "assistant", "content": parts}], open_reply=False)
    return TemplateCapabilities(
        system=probes.RULES in template.probe([probes.system(), user]),
        late_system=_in_order(late, probes.ANSWER, probes.RULES, probes.FOLLOW_UP),
        alternates=not template.probe([user, follow_up]),
        # A template that knows no parts prints the list itself.
        reasoning_in_parts=probes.THOUGHT not in turn
        and probes.THOUGHT in in_parts
        and "'type'" not in in_parts,
        tools=_tool_capabilities(template, tokenizer),
        ending=turn.partition(probes.ANSWER)[2],
        sample=late + turn + template.probe([probes.system(), user], [probes.TOOL]),
    )


def _tool_capabilities(template: Template, tokenizer: Tokenizer) -> ToolCapabilities | None:
    found = _find_format(template, tokenizer)
    if found is None:
        return None
    format, as_text = found
    first = _call(format, as_text)
    second = _call(format, as_text, "ProbeSecond")
    blank, absent = _loop(template, [first], ""), _loop(template, [first], None)
    no_text = None if absent and (not blank or len(absent) < len(blank)) else ""
    last_turn = {**probes.assistant(no_text), "tool_calls": [first]}
    ended = template.probe([probes.user(), last_turn], [probes.TOOL], open_reply=False)
    listed = probes.PURPOSE in template.probe([probes.system(), probes.user()], [probes.TOOL])
    listed_alone = probes.PURPOSE in template.probe([probes.user()], [probes.TOOL])
    with_text = _loop(template, [first], probes.ANSWER)
    return ToolCapabilities(
        format=format,
        arguments_as_text=as_text,
        lists_tools=listed,
        lists_only_in_system=listed and not listed_alone,
        parallel="ProbeSecond" in _loop(template, [first, second], no_text),
        text_with_calls=_in_order(with_text, probes.ANSWER, probes.VALUE),
        no_text=no_text,
        ending=ended.partition(probes.VALUE)[2],
    )


def _find_format(template: Template, tokenizer: Tokenizer) -> tuple[CallFormat, bool] | None:
    """The format that the template writes a call in, and whether it takes arguments as text."""
    formats = list(FORMATS)
    if tokenizer.call_parser:
        formats.append(LibraryCalls.around(tokenizer.call_parser))
    loose = None
    for format in formats:
        for as_text in (False, True):
            calls = [_call(format, as_text)]
            text = _loop(template, calls, "") or _loop(template, calls, None)
            signature = format.signature(probes.NAME, probes.KEY, probes.VALUE, calls[0]["id"])
            if probes.VALUE not in text:
                continue
            if signature in text and not (loose and isinstance(format, LibraryCalls)):
                return format, as_text
            if "".join(signature.split()) in "".join(text.split()):
                loose = loose or (format, as_text)
    return loose


def _call(format: CallFormat, as_text: bool, value: str = probes.VALUE) -> Entry:
    return probes.call(format.history_id(_CALL_ID, probes.NAME, 0), as_text=as_text, value=value)


def _loop(template: Template, calls: list[Entry], text: str | None) -> str:
    turn = {**probes.assistant(text), "tool_calls": calls}
    results = [probes.result(call["id"]) for call in calls]
    return template.probe([probes.user(), turn, *results], [probes.TOOL])


def _in_order(text: str, *parts: str) -> bool:
    places = [text.find(part) for part in parts]
    return -1 not in places and places == sorted(places)
