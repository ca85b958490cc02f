"""The sweep of `scripts/template_sweep`, on our templates and on the vendors' if they are there."""

import pytest

from scripts.template_sweep.checks import sweep
from tests.chat.vendors import STAND_INS, VENDORS
from tests.support.templates import VENDOR_TEMPLATES, vendor_template

TEMPLATES = {f"own {name}": text for name, text in STAND_INS.items()} | {
    file.stem: vendor_template(file.stem) for file in sorted(VENDOR_TEMPLATES.glob("*.jinja"))
}
NOT_THINKING = {"LFM2.5-Instruct", "Qwen3-Coder", "Kimi-K2-Instruct", "MiMo-VL"}
THINKING = {"Cohere2MoE", "Apertus-8B-Instruct", "Apriel-1.6-15b-Thinker-fixed", "Reka-Edge"}
NOT_WRITTEN = {
    "LFM2-8B-A1B": "known from the model's family",
    "LFM2.5-Instruct": "known from the model's family",
    "MiroThinker": "described by ds4",
    "meetkai-functionary-medium-v3.2": "described by ds4",
}


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_template_passes_the_sweep(name):
    result = sweep(TEMPLATES[name])
    assert not result.failures
    if name in THINKING | NOT_THINKING:
        assert bool(result.thinking) == (name in THINKING)
    # The checks would also pass if ds4's own format took the place of the model's.
    origin = "written by the template" if "tool_calls" in TEMPLATES[name] else "described by ds4"
    assert result.origin == NOT_WRITTEN.get(name, origin)
    if family := next((key for key in VENDORS if VENDORS[key].file == name), None):
        stand_in = sweep(STAND_INS[family])
        assert (stand_in.thinking, stand_in.calls) == (result.thinking, result.calls)


@pytest.mark.parametrize(
    ("part", "broken"),
    [
        (
            "call.function.arguments | tojson",
            'call.function.arguments | tojson | replace("7.5", "7")',
        ),
        ('"<tool_response>\\n" ~ m.content', '"<tool_response>\\n"'),
    ],
)
def test_the_sweep_notices_a_template_that_loses_something(part, broken):
    assert list(sweep(STAND_INS["qwen3"].replace(part, broken)).failures) == ["tool loop"]
