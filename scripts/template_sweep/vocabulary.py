"""A stand-in for the tokenizer files that come with a template."""

import re

from tests.chat.vendors import Model, Vendor, custom

_SPECIAL = re.compile(
    r"<[|｜][^<>\s'\"]+>|<[^<>\s'\"]+[|｜]>|\[/?[A-Z_]{3,}\]|<(?:start|end)_of_\w+>|<sep>"
)
_UNFLAGGED = re.compile(r"</?(?:\w+:)?(?:think|tool_calls?|tool_response|arg_key|arg_value)>")
# A template that leaves a turn open cannot show its end, so the vendors' files name these.
_NAMED_STOPS = (
    *("<|observation|>", "<|assistant_end|>", "<|tools_suffix|>", "<|tool_response>"),
    *("<|eom_id|>", "<|call|>", "<|END_OF_TURN_TOKEN|>"),
)


def model_for(template: str) -> Model:
    """A chat format on a small vocabulary, with a token for each marker that the template has."""
    special = sorted(set(_SPECIAL.findall(template)))
    stops = ["</s>", *(stop for stop in _NAMED_STOPS if stop in special)]
    if "<|observation|>" in special:
        stops.append("<|user|>")
    unflagged = sorted(set(_UNFLAGGED.findall(template)))
    return custom(
        template, Vendor(None, " ".join(stops), " ".join(special), " ".join(unflagged), "<s>")
    )
