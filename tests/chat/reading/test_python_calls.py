"""The grammar of Python-style calls. The other files here cover reading them."""

import json

import jsonschema
import pytest

from ds4.chat.conversation import Tool
from ds4.chat.tools.known import LFM2
from scripts.template_sweep.vocabulary import model_for
from tests.chat.replies import CLOCK, WEATHER, ask, meaning
from tests.chat.test_constraints import REQUIRED, SCHEMA, STRICT, babble, follow
from tests.chat.test_discovery import INVENTED, invented


@pytest.fixture(scope="module")
def model():
    call = INVENTED["python"][1]
    return model_for(invented(LFM2.section_open, call, LFM2.separator, LFM2.section_close))


@pytest.mark.parametrize("seed", range(4))
def test_whatever_the_model_picks_a_forced_call_fits_its_tool(model, seed):
    message = babble(model, ask(tools=(STRICT, CLOCK), tool_choice=REQUIRED), seed)
    assert message.tool_calls
    assert message.content == ""
    for tool, arguments in meaning(message):
        jsonschema.validate(arguments, {"book": SCHEMA, "clock": {"const": {}}}[tool])


@pytest.mark.parametrize("tool", [WEATHER, Tool("get_weather", "", {"type": "object"})])
def test_the_grammar_allows_pythons_constants_and_skipped_arguments(model, tool):
    arguments = {"city": 'a "b"\n', "exact": True, "note": None, "where": {"up": False}}
    calls = f"get_weather({LFM2.write_arguments(arguments)}), clock()"
    assert f"exact=True, note=None, where={json.dumps(arguments['where'])}" in calls
    chat = ask(tools=(tool, CLOCK), tool_choice=REQUIRED)
    message = follow(model, chat, LFM2.section_open + calls + LFM2.section_close)
    assert meaning(message) == [("get_weather", arguments), ("clock", {})]
