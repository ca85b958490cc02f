"""Finds the call format of a model whose template never writes a call."""

import re
from collections.abc import Container
from dataclasses import replace

from ds4.chat.discovery import probes
from ds4.chat.discovery.markup import TAG
from ds4.chat.tools.base import CallFormat
from ds4.chat.tools.headed import HeadedCalls
from ds4.chat.tools.known import LFM2
from ds4.chat.tools.objects import ObjectCalls

# Examples have placeholders for values, so they are not JSON.
_OBJECT_EXAMPLE = re.compile(
    rf"""(?P<open>(?:{TAG})\s*(?P<list>\[)?)\s*
    \{{\s*["'](?P<name_key>name|tool_name)["']\s*:[^{{}}]{{1,80}}?
    ["'](?P<arguments_key>arguments|parameters)["']\s*:
    (?P<rest>.{{1,400}}?)
    (?P<close>(?(list)\]|(?<=[}}.]))\s*(?:</[^<>\s]+>|<[|][^<>\s]+>|\[/[A-Z_]+\]))""",
    re.VERBOSE | re.DOTALL,
)
_HEADED_EXAMPLE = re.compile(
    r"(?P<open><(?P<tag>\w+)=)[^<>\n]{1,40}>\s*\{.{0,200}?\}\s*</(?P=tag)>"
)


def format_in_description(prompt: str) -> CallFormat | None:
    """The format of the example call in a prompt that offers the probe tool, if there is one."""
    for example in _OBJECT_EXAMPLE.finditer(prompt):
        if probes.NAME in example[0]:  # This is the list of tools, which has the same members.
            continue
        keys = example.groupdict()
        format = ObjectCalls(
            open="", name_key=keys["name_key"], arguments_key=keys["arguments_key"]
        )
        open, close = example["open"], example["close"]
        if example["list"]:
            return replace(format, section_open=open, separator=", ", section_close=close)
        if re.search(r"\}\s*(\{|\.\.\.)", example["rest"]):
            return replace(format, section_open=open, separator="\n", section_close=close)
        return replace(format, open=open, separator="\n", close=close)
    if headed := _HEADED_EXAMPLE.search(prompt):
        return HeadedCalls(open=headed["open"], head_end=">", close=f"</{headed['tag']}>")
    return None


def format_of_family(prompt: str, added_tokens: Container[str]) -> CallFormat | None:
    """The format of a model that was trained to call tools without being shown how."""
    # Conversions do not always keep LFM's tokens, but its templates all use these words.
    if LFM2.openers[0] in added_tokens or "List of tools: " in prompt:
        return LFM2
    # Granite 3 and Phi-4-mini follow this token with a JSON list.
    if "<|tool_call|>" in added_tokens or "<|tool_call|>" in prompt:
        close = "<|/tool_call|>" if "<|/tool_call|>" in added_tokens else ""
        return ObjectCalls(
            section_open="<|tool_call|>[", open="", separator=", ", section_close="]" + close
        )
    return None
