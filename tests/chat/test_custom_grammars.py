"""A custom tool's input fits its grammar, however the model's format spells a string."""

import json
import re

import pytest

from ds4.chat.conversation import InputGrammar, Message, Tool, ToolChoice
from ds4.errors import RequestError
from tests.chat.replies import CLOCK, ask, call, meaning, written
from tests.chat.test_constraints import babble, follow
from tests.chat.vendors import CALLERS, vendor

PATCH = r"""
start: "*** Begin\n" line+ "*** End" LF?
line: "+" /(.*)/ LF
%import common.LF
"""
NESTED = r"""
start: item
item: "(" item ("," item)* ")" | /"[a\\]"/
%ignore /\t/
"""


def custom(name, syntax, definition):
    parameters = {"type": "object", "properties": {"input": {"type": "string"}}}
    return Tool(name, "", parameters, grammar=InputGrammar(syntax, definition))


def allows(name, tool, text):
    model, chat = vendor(name), ask(tools=(custom("other", "regex", "x"), tool, CLOCK))
    turn = Message("assistant", "", "Hm", (call(tool.name, input=text),))
    try:
        message = follow(model, chat, written(model, chat, turn))
    except AssertionError:
        return False
    assert meaning(message) == meaning(turn)
    return True


@pytest.mark.parametrize("name", CALLERS)
def test_whatever_the_model_picks_the_input_fits(name):
    pattern = r'[é<"\\\n\t]{1,6}-\d'
    chat = ask(
        tools=(custom("code", "regex", pattern),),
        tool_choice=ToolChoice("required", "code"),
        think=False,
    )
    for seed in range(4):
        (made,) = babble(vendor(name), chat, seed).tool_calls
        assert re.fullmatch(pattern, json.loads(made.arguments)["input"])


@pytest.mark.parametrize("name", CALLERS)
def test_a_lark_grammar_allows_its_texts_and_no_others(name):
    patch, nested = custom("patch", "lark", PATCH), custom("nested", "lark", NESTED)
    for ending in ("", "\n"):
        assert allows(name, patch, '*** Begin\n+print("a\\n") # <é\n+\n*** End' + ending)
    assert not allows(name, patch, "*** Begin\n-a\n*** End")
    assert not allows(name, patch, "*** Begin\n+a\n")
    assert allows(name, nested, '(("a",\t"\\"),"a")')
    assert not allows(name, nested, '(("a")')


def test_an_input_cannot_spell_the_marker_that_ends_it():
    tool = custom("any", "regex", "(?s:.*)!")
    assert allows("qwen3.5", tool, "a</parameters>b!")
    assert not allows("qwen3.5", tool, "a</parameter>b!")


@pytest.mark.parametrize(
    ("syntax", "definition", "cause"),
    [("lark", "start: nothing", "nothing"), ("regex", "(", "unclosed")],
)
def test_a_wrong_grammar_is_refused_with_its_tool_and_cause(syntax, definition, cause):
    with pytest.raises(RequestError, match=f"grammar in the tool 'odd'.*{cause}"):
        vendor("qwen3").format.prompt(ask(tools=(custom("odd", syntax, definition),)))
