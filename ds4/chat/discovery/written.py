"""Finds the format in which a template writes the calls of a conversation."""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import product

from ds4.chat.conversation import Tool
from ds4.chat.discovery import probes
from ds4.chat.discovery.layout import ARGUMENTS, learn_layouts
from ds4.chat.discovery.markup import TAG, between, common_start
from ds4.chat.output.builder import MessageBuilder
from ds4.chat.output.scanner import Scanner, result
from ds4.chat.output.thinking import Style
from ds4.chat.prompt.template import Entry, Template
from ds4.chat.tokenizer import Tokenizer
from ds4.chat.tools.base import CallFormat
from ds4.chat.tools.known import FORMATS
from ds4.chat.tools.library import LibraryCalls
from ds4.chat.tools.reading.site import CallSite

# The text has the characters that XML would escape, to reveal a template that does so.
_TYPED_ARGUMENTS = {
    "a_text": f"{probes.VALUE}, & a\n<b>",
    "b_number": 7,
    "c_flag": True,
    "d_list": [1, "x"],
}
_TYPED_TOOL = Tool(
    "typed_tool",
    parameters={
        "properties": {
            "a_text": {"type": "string"},
            "b_number": {"type": "integer"},
            "c_flag": {"type": "boolean"},
            "d_list": {"type": "array"},
        }
    },
)
_Call = tuple[str, object]


@dataclass(frozen=True)
class CallProbe:
    """Renders turns with calls, in one of the shapes that templates expect of such a message."""

    template: Template
    arguments_as_text: bool
    no_text: str | None
    """The content of a message that has only calls."""

    def entries(self, calls: Sequence[_Call], format: CallFormat | None = None) -> list[Entry]:
        """Each name and arguments as a template takes them, with an id that suits `format`."""
        entries = []
        for rank, (name, arguments) in enumerate(calls):
            id = f"{probes.ID_STEM}{rank}"
            id = format.history_id(id, name, rank) if format else id
            value = json.dumps(arguments) if self.arguments_as_text else arguments
            entries.append(probes.call(id, name, value))
        return entries

    def render(self, *rounds: list[Entry], text: str = "", thought: bool = False) -> str:
        """A question and a turn with results for each round, from the question's end on."""
        messages = [probes.user()]
        for calls in rounds:
            turn, *results = probes.loop(calls, text or self.no_text)[1:]
            messages += [probes.assistant() | turn if thought else turn, *results]
        return self.template.probe(messages, [probes.TOOL]).partition(probes.QUESTION)[2]

    def one_call(self, format: CallFormat | None = None) -> str:
        return self.render(self.entries([probes.CALL], format))


def written_format(
    template: Template, tokenizer: Tokenizer, style: Style | None
) -> tuple[CallFormat, CallProbe] | None:
    """The format, with the shape of message that brings it out. None if ds4 can read none.

    A format with rules of its own is preferred, then a learned one, then mlx-lm's parser.
    """
    candidates = (CallProbe(template, *shape) for shape in product((False, True), ("", None)))
    shapes = [probe for probe in candidates if probes.VALUE in probe.one_call()]
    for format, probe in product(FORMATS, shapes):
        id = probe.entries([probes.CALL], format)[0]["id"]
        signature = format.signature(probes.NAME, probes.KEY, probes.VALUE, id)
        if "".join(signature.split()) in "".join(probe.one_call(format).split()):
            return format, probe
    for probe in filter(_keeps_arguments_apart, shapes):
        for format in _learned_formats(probe, tokenizer, style):
            return format, probe
    if tokenizer.call_parser:
        format = LibraryCalls.around(tokenizer.call_parser)
        for probe in shapes:
            if format.open in probe.one_call(format):
                return format, probe
    return None


def _keeps_arguments_apart(probe: CallProbe) -> bool:
    """False for text arguments where the template takes a mapping too, and writes it otherwise.

    Such a template wraps the text as one value, which is not how its model calls.
    """
    text = replace(probe, arguments_as_text=False).one_call()
    return not probe.arguments_as_text or probes.VALUE not in text or repr(probes.CALL[1]) in text


def _learned_formats(
    probe: CallProbe, tokenizer: Tokenizer, style: Style | None
) -> Iterator[CallFormat]:
    """The layouts with which ds4 reads other calls from this template back exactly."""
    template = probe.template
    answer = {"role": "assistant", "content": probes.ANSWER}
    chat = template.probe([probes.user(), answer, probes.user(probes.FOLLOW_UP)], [probes.TOOL])
    prompt = template.probe([probes.user()], [probes.TOOL])
    chat, prompt = (text.partition(probes.QUESTION)[2] for text in (chat, prompt))
    stops = [tokenizer.decode([id]) for _, id in tokenizer.named_stops if isinstance(id, int)]
    framing = {*re.findall(TAG, between(chat, probes.ANSWER, probes.FOLLOW_UP)), *stops}

    def turn(calls: Sequence[_Call]) -> str:
        """The rendering from where the model's own markup for the calls begins."""
        text = probe.render(probe.entries(calls))
        start = max(len(common_start(text, other)) for other in (chat, prompt))
        first_value = text.find(probes.VALUE)
        if style and (close := text.rfind(style.close, 0, first_value)) >= 0:
            start = max(start, close + len(style.close))
        return text[start:].partition(probes.RESULT)[0]

    pair = [(probes.NAME, ARGUMENTS)] * 2
    count = 2 if turn(pair).count(probes.VALUE) == 2 else 1
    typed: _Call = (_TYPED_TOOL.name, _TYPED_ARGUMENTS)
    trial = [probes.CALL, typed][-count:]
    long_id = [{**entry, "id": "a_longer_probe_id"} for entry in probe.entries([probes.CALL])]
    for format in learn_layouts(turn(pair[:count]), framing):
        if format.openers[0] and _read(format, turn(trial)) == trial:
            yield replace(format, short_ids=not probe.render(long_id))


def _read(format: CallFormat, text: str) -> list[_Call]:
    tools = [Tool(probes.NAME), _TYPED_TOOL]
    scanner, builder = Scanner.over(text), MessageBuilder((), tools, single=False)
    # A reply's reader starts again at each opener, too.
    while (start := text.find(format.openers[0], scanner.offset)) >= 0:
        scanner.seek(start)
        result(format.read(CallSite(scanner, builder)))
        if scanner.offset <= start:
            break
    return [(call.name, json.loads(call.arguments)) for call in builder.message().tool_calls]
