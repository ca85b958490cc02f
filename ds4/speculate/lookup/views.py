"""A message's text as a model would write it back: without what a tool put around the lines."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress

_NUMBERED = re.compile(
    r"""^(?:[^\s:]{1,200}?[:-](?=\d+[:-]))?  # grep's file name
    [ ]{0,8}L?\d{1,7}                        # The line number
    (?:[\t→:-]|[ ]?[|│]|$)                   # What follows it
    (.*)""",
    re.MULTILINE | re.VERBOSE,
)
_HUNK = re.compile(r"^@@.*\n((?:[-+ \\].*\n?|\n)+)", re.MULTILINE)


def plain_views(text: str) -> list[str]:
    """The files and code that the text shows, as they really are. Empty if it shows none."""
    wrapped = list(_wrapped_texts(text))
    bare = [view for each in wrapped or [text] for view in (_unnumbered(each), *_diff_sides(each))]
    return [*wrapped, *filter(None, bare)]


def _wrapped_texts(text: str) -> Iterator[str]:
    """Some agents send a tool's output as a string in a JSON object."""
    if text.startswith("{"):
        with suppress(ValueError, RecursionError):
            values = json.loads(text).values()
            yield from (value for value in values if isinstance(value, str) and "\n" in value)


def _unnumbered(text: str) -> str:
    lines = _NUMBERED.findall(text)
    # Indents are even, so if most here are odd, a space belongs to the number: "12: x = 1".
    indents = [len(line) - len(line.lstrip(" ")) for line in lines if line.strip()]
    if 0 not in indents and 2 * sum(indent % 2 for indent in indents) > len(indents):
        lines = [line[1:] for line in lines]
    return "\n".join(lines) + "\n" if len(indents) > 1 else ""


def _diff_sides(text: str) -> list[str]:
    """The hunks of a unified diff, before the change and after it."""
    lines = "".join(_HUNK.findall(text)).splitlines()
    return [
        "".join(line[1:] + "\n" for line in lines if not line.startswith((other_side, "\\")))
        for other_side in "+-"
    ]
