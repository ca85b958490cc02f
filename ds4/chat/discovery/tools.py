"""Decides how tools reach a model: through its template, or with ds4's help."""

from dataclasses import dataclass
from typing import Literal

from ds4.chat.discovery.described import format_in_description, format_of_family
from ds4.chat.discovery.written import written_format
from ds4.chat.output.thinking import Thinker
from ds4.chat.prompt import probes
from ds4.chat.prompt.template import Entry, Template
from ds4.chat.prompt.tool_adapter import CallWriter, ToolAdapter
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
    format: CallFormat
    origin: Origin
    adapter: ToolAdapter
    """Supplies what the template lacks. The fields below describe the two together."""
    ending: str
    """What follows the last value of the last call, where that call ends the chat."""
    arguments_as_text: bool = False
    parallel: bool = True
    """One message can hold several calls."""
    text_with_calls: bool = True
    reasoning_with_calls: bool = True
    no_text: str | None = ""
    """The content of a message that has only calls."""

    @property
    def summary(self) -> str:
        """One line for the user: a call in this format, and where the format comes from."""
        example = self.format.example("NAME", "KEY", "VALUE", "ID")
        return f"{' '.join(example.split())} ({self.origin})"


def learn_tools(template: Template, tokenizer: Tokenizer, thinker: Thinker) -> ToolCapabilities:
    if found := written_format(template, tokenizer):
        return _written_by_template(template, *found)
    return _written_by_ds4(template, tokenizer, thinker)


def _written_by_template(template: Template, format: CallFormat, as_text: bool) -> ToolCapabilities:
    def loop(calls: list[Entry], text: str | None) -> str:
        return template.probe(probes.loop(calls, text), [probes.TOOL])

    id = format.history_id("probe0001", probes.NAME, 0)
    first = probes.call(id, as_text=as_text)
    second = probes.call(id, as_text=as_text, value=probes.SECOND_VALUE)
    blank, absent = loop([first], ""), loop([first], None)
    no_text = None if absent and (not blank or len(absent) < len(blank)) else ""
    ended = template.probe(probes.loop([first], no_text)[:2], [probes.TOOL], open_reply=False)
    lists_tools = probes.PURPOSE in _offer(template)
    return ToolCapabilities(
        format=format,
        origin="written by the template",
        adapter=_adapter(template, format, lists_tools=lists_tools),
        ending=ended.partition(probes.VALUE)[2],
        arguments_as_text=as_text,
        parallel=probes.SECOND_VALUE in loop([first, second], no_text),
        text_with_calls=probes.in_order(loop([first], probes.ANSWER), probes.ANSWER, probes.VALUE),
        reasoning_with_calls=probes.THOUGHT in blank + absent,
        no_text=no_text,
    )


def _written_by_ds4(template: Template, tokenizer: Tokenizer, thinker: Thinker) -> ToolCapabilities:
    offer = _offer(template)
    origin: Origin
    if format := format_in_description(offer):
        origin = "described by the template"
    elif format := format_of_family(offer, tokenizer.added):
        origin = "known from the model's family"
    else:
        # The template's own list stays out, since it may ask for a format that ds4 cannot read.
        format, origin, offer = HERMES, "described by ds4", ""
    lists_tools = probes.PURPOSE in offer

    answered = [probes.user(), probes.assistant()]
    turn = template.probe(answered, open_reply=False)
    after_result = template.probe([*answered, probes.result("probe0001")], [probes.TOOL])
    opens_reply = template.probe([probes.user()]).rpartition(probes.QUESTION)[2][-8:]
    writer = CallWriter(
        format=format,
        thinker=None if probes.THOUGHT in turn else thinker,
        has_tool_role=lists_tools
        and probes.RESULT in after_result
        and after_result.endswith(opens_reply),
    )
    call = writer.write_calls([probes.call("probe0001", as_text=False)])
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
