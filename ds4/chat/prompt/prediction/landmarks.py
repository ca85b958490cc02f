"""Learns how to find, in any prompt, the place where a stand-in prompt and its sequel part."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from typing import Literal

from ds4.chat.encoding.encoder import common_length

_STAND_IN_TEXT = re.compile(r"Probe[A-Za-z]+|probe_?[a-z0-9]+")
"""The texts of `probes`. Whatever else is in a stand-in prompt is the template's own text."""
_NEAR_CHARACTERS = 64


@dataclass(frozen=True)
class Landmark:
    pattern: re.Pattern[str]
    """A match ends where the sequel leaves the prompt."""
    choose: Literal["first", "last", "before the first message"]
    sequel_text: str
    """How the sequel goes on from there."""

    def find(self, text: str, first_message: str) -> int | None:
        """The offset in an escaped prompt, or None if the prompt lacks the landmark."""
        ends = [match.end() for match in self.pattern.finditer(text)]
        if self.choose == "before the first message":
            starts = (first_message, first_message.strip())
            ends = [end for end in ends if text.startswith(starts, end)]
        return ends[-1 if self.choose == "last" else 0] if ends else None


def learn_landmark(
    text: str, sequel: str, first_message: str, controls: re.Pattern[str]
) -> Landmark | None:
    """Returns the first candidate that finds the right place in the stand-in `text`, if any does.

    `first_message` is the text of its first message that is not the system's.
    """
    parting = common_length(text, sequel)
    for match in _STAND_IN_TEXT.finditer(text):
        if match.start() < parting < match.end():
            parting = match.start()
    candidates = _candidates(text, parting, sequel, first_message, controls)
    return next((each for each in candidates if each.find(text, first_message) == parting), None)


def _candidates(
    text: str, parting: int, sequel: str, first_message: str, controls: re.Pattern[str]
) -> Iterator[Landmark]:
    """The least specific comes first, because it fits the most prompts.

    Messages cannot spell a control token, so one in a pattern keeps it from matching their text.
    """
    sequel_text = sequel[parting : parting + _NEAR_CHARACTERS]
    before = _STAND_IN_TEXT.split(text[:parting])[-1]
    after, *later = _STAND_IN_TEXT.split(text[parting:])
    here = len(before)
    spans = [match.span() for match in controls.finditer(before + after)]
    starts = [start for start, _ in reversed(spans) if start < here] or [max(here - 4, 0)]

    if text.startswith(first_message, parting):
        # Every turn's header may end alike, so the control token before the last is taken too.
        start = starts[1] if starts[1:] and here - starts[1] <= _NEAR_CHARACTERS else starts[0]
        pattern = re.compile(re.escape(before[start:]))
        yield Landmark(pattern, "before the first message", sequel_text)
        return
    if not later:
        aheads = [rf"(?={re.escape(after)}\Z)"]
    elif not spans:
        return
    elif after:
        ends = [end - here for _, end in spans if end > here][:1]
        aheads = [f"(?={re.escape(after[:end])})" for end in (*ends, _NEAR_CHARACTERS)]
    else:
        aheads = [f"(?!{re.escape(sequel_text[:2])})", ""]
    for start, ahead in product(starts[:2], aheads):
        pattern = re.compile(re.escape(before[start:]) + ahead)
        yield Landmark(pattern, "first", sequel_text)
        yield Landmark(pattern, "last", sequel_text)
