"""Decides how tools reach a model: through its template, or with ds4's help."""

from dataclasses import dataclass, replace
from typing import Literal

from ds4.chat.discovery import probes
from ds4.chat.discovery.described import format_in_description, format_of_family
from ds4.chat.discovery.written import CallProbe, written_format
from ds4.chat.output.thinking import Thinker
from ds4.chat.prompt.template import Template
from ds4.chat.prompt.tool_adapter import CallWriter, ToolAdapter, can_write
from ds4.chat.tokenizer import Tokenizer
from ds4.chat.tools.base import CallFormat
from ds4.chat.tools.known import HERMES

Origin = Literal[
    "written by the template",
    "described by the template",
    "known from the model's family",
    "described by ds4",
]


@dataclass(frozen=True, kw_only=True)
class ToolCapabilities:
    """How a model calls tools, and the shape in which its template takes a message with calls."""

    format: CallFormat
    origin: Origin
    adapter: ToolAdapter
    """Supplies what the template lacks. The fields below describe the two together."""
    ending: str
    """What follows the last value of the last call, where that call ends the chat."""
    arguments_as_text: bool = False
    """The arguments are given as JSON text, and not as a mapping."""
    parallel: bool = True
    """One message can hold several calls."""
    text_with_calls: bool = True
    """A message's text is written before its calls."""
    reasoning_with_calls: bool = True
    """The reasoning of a message with calls is written."""
    no_text: str | None = ""
    """The content of a message that has only calls."""

    @property
    def summary(self) -> str:
        """One line for the user: a call in this format, and where the format comes from."""
        example = self.format.example("NAME", "KEY", "VALUE", "ID")
        return f"{' '.join(example.split())} ({self.origin})"


def learn_tools(template: Template, tokenizer: Tokenizer, thinker: Thinker) -> ToolCapabilities:
    """Never fails: a template with no usable format gets one that ds4 describes."""
    offer = _offer(template)
    lists_tools = probes.PURPOSE in offer
    origin: Origin
    format: CallFormat | None
    if found := written_format(template, tokenizer, thinker.style):
        (format, probe), origin = found, "written by the template"
        if _writes_every_turn(format, probe) or not can_write(format):
            return _written_by_template(format, probe, lists_tools)
        # Distilled models inherit such a template, but not its tokens or the training on them.
        format = format if format.openers[0] in tokenizer.added else None
    elif format := format_in_description(offer):
        origin = "described by the template"
    else:
        format, origin = format_of_family(offer, tokenizer.added), "known from the model's family"
    if format is None:
        # The template's own list stays out, since it may ask for a format that ds4 cannot read.
        format, origin, lists_tools = HERMES, "described by ds4", False
    return _written_by_ds4(template, thinker, format, origin, lists_tools)


def _writes_every_turn(format: CallFormat, probe: CallProbe) -> bool:
    """False for DeepSeek's older templates, which leave out the markers around some calls."""
    calls = probe.entries([probes.CALL], format)
    once, twice = probe.render(calls), probe.render(calls, calls)
    markers = filter(None, (format.section_open.strip(), format.section_close.strip()))
    return not twice or all(0 < once.count(marker) < twice.count(marker) for marker in markers)


def _written_by_template(
    format: CallFormat, probe: CallProbe, lists_tools: bool
) -> ToolCapabilities:
    other_call = (probes.NAME, {probes.KEY: probes.OTHER_VALUE})
    first, second = probe.entries([probes.CALL, other_call], format)
    # Some templates write an empty text's markers, and leave them out if there is no text at all.
    without_text = replace(probe, no_text=None)
    rendered = without_text.render([first])
    if probes.VALUE in rendered and len(rendered) < len(probe.render([first])):
        probe = without_text
    last_turn = probes.loop([first], probe.no_text)[:2]
    ended = probe.template.probe(last_turn, [probes.TOOL], open_reply=False)
    # The text comes with a thought, because gpt-oss's template takes either but not both.
    with_text = probe.render([first], text=probes.ANSWER, thought=True)
    return ToolCapabilities(
        format=format,
        origin="written by the template",
        adapter=_adapter(probe.template, format, lists_tools=lists_tools),
        ending=ended.partition(probes.VALUE)[2],
        arguments_as_text=probe.arguments_as_text,
        parallel=probes.OTHER_VALUE in probe.render([first, second]),
        text_with_calls=probes.in_order(with_text, probes.ANSWER, probes.VALUE),
        reasoning_with_calls=probes.THOUGHT in probe.render([first], thought=True),
        no_text=probe.no_text,
    )


def _written_by_ds4(
    template: Template, thinker: Thinker, format: CallFormat, origin: Origin, lists_tools: bool
) -> ToolCapabilities:
    answered = [probes.user(), probes.assistant()]
    turn = template.probe(answered, open_reply=False)
    after_result = template.probe([*answered, probes.result()], [probes.TOOL])
    writer = CallWriter(
        format=format,
        thinker=None if probes.THOUGHT in turn else thinker,
        # Many templates print any role, though their model never saw a tool's.
        has_tool_role=origin != "described by ds4" and probes.RESULT in after_result,
    )
    call = writer.write_calls([probes.call()])
    return ToolCapabilities(
        format=format,
        origin=origin,
        adapter=_adapter(template, format, lists_tools=lists_tools, writer=writer),
        ending=call.partition(probes.VALUE)[2] + turn.partition(probes.ANSWER)[2],
    )


def _adapter(
    template: Template,
    format: CallFormat,
    *,
    lists_tools: bool,
    writer: CallWriter | None = None,
) -> ToolAdapter:
    listed_alone = probes.PURPOSE in template.probe([probes.user()], [probes.TOOL])
    return ToolAdapter(
        format=format,
        lists_tools=lists_tools,
        lists_only_in_system=lists_tools and not listed_alone,
        has_system_role=probes.RULES in template.probe([probes.system(), probes.user()]),
        writer=writer,
    )


def _offer(template: Template) -> str:
    """A first prompt that offers the probe tool."""
    with_system = template.probe([probes.system(), probes.user()], [probes.TOOL])
    return with_system or template.probe([probes.user()], [probes.TOOL])
