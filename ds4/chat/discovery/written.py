"""Finds the format in which a template writes the calls of a conversation."""

from ds4.chat.prompt import probes
from ds4.chat.prompt.template import Template
from ds4.chat.tokenizer import Tokenizer
from ds4.chat.tools.base import CallFormat
from ds4.chat.tools.known import FORMATS
from ds4.chat.tools.library import LibraryCalls


def written_format(template: Template, tokenizer: Tokenizer) -> tuple[CallFormat, bool] | None:
    """The format that the template writes a call in, and whether it takes arguments as text."""
    formats = list(FORMATS)
    if tokenizer.call_parser:
        formats.append(LibraryCalls.around(tokenizer.call_parser))
    loose = None
    for format in formats:
        for as_text in (False, True):
            calls = [probes.call(format.history_id("probe0001", probes.NAME, 0), as_text=as_text)]
            text = template.probe(probes.loop(calls, ""), [probes.TOOL]) or template.probe(
                probes.loop(calls, None), [probes.TOOL]
            )
            signature = format.signature(probes.NAME, probes.KEY, probes.VALUE, calls[0]["id"])
            if probes.VALUE not in text:
                continue
            if signature in text and not (loose and isinstance(format, LibraryCalls)):
                return format, as_text
            if "".join(signature.split()) in "".join(text.split()):
                loose = loose or (format, as_text)
    return loose
