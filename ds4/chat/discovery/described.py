"""Finds the call format of a model whose template never writes a call."""

import re
from collections.abc import Container

from ds4.chat.prompt import probes
from ds4.chat.tools.base import CallFormat
from ds4.chat.tools.objects import ObjectCalls

_TAG = r"<[^<>\s\"]+>|\[/?[A-Z_]+\]"
_EXAMPLE = re.compile(
    rf"""(?P<open>(?P<tag>{_TAG})\s*)
    \{{\s*["']name["']\s*:[^{{}}]{{1,80}}?["'](?P<key>arguments|parameters)["']\s*:
    .{{1,400}}?\}}
    (?P<close>\s*(?:{_TAG}))""",
    re.VERBOSE | re.DOTALL,
)


def format_in_description(prompt: str) -> CallFormat | None:
    """The format of the example call in a prompt that offers the probe tool, if there is one."""
    for example in _EXAMPLE.finditer(prompt):
        if probes.NAME not in example[0]:  # The list of tools has the same members.
            return ObjectCalls(
                open=example["open"],
                close=example["close"],
                separator="\n",
                arguments_key=example["key"],
            )
    return None


def format_of_family(prompt: str, added_tokens: Container[str]) -> CallFormat | None:
    """The format of a model that was trained to call tools without being shown how."""
    return None
