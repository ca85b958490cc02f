"""A valid request is served with all of its text, whatever the template expects."""

import json
import re

import pytest

from ds4.chat.conversation import Chat, Message, Tool, ToolCall
from ds4.errors import ModelError
from scripts.template_sweep.vocabulary import model_for
from tests.chat.replies import ask, call, extend, meaning, parse, results, written
from tests.chat.vendors import custom, vendor
from tests.support.templates import VENDOR_TEMPLATES

TURNS = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>{% endfor %}"
PARTS = (
    "{% for m in messages %}{{ m.role }}: {% for part in m.content %}"
    "{% if part.type == 'text' %}{{ part.text }}{% endif %}{% endfor %};\n{% endfor %}"
)
OWN = {
    "needs a user": "{{ raise_exception('No user') if not messages | selectattr('role', 'eq', "
    "'user') | list }}" + TURNS,
    "loops over tools": "{% for tool in tools %}{{ tool }}{% endfor %}" + TURNS,
    "reads parts": PARTS,
    "reads one message": "Q: {{ messages[-1].content }}",
    "sets fields": "{% for message in messages %}{% set message.content = message.content ~ '.' %}"
    "{% endfor %}" + TURNS,
    "joins defaults": "{% for tool in tools or [] %}<tool_call>{{ tool.function.description }}"
    "{% for p in tool.function.parameters.properties.values() %}"
    "{{ p.type + p.description + p.get('default', '') }}{% endfor %}{% endfor %}" + TURNS,
}
SHARED = sorted(path.stem for path in VENDOR_TEMPLATES.glob("*.jinja"))
# A letter is a message: system, user, assistant, tool, a call, and a call beside text.
HISTORIES = "s sa a au sau uu uaau ua uas usu t ut uat uctt uc ucu uctu suct uCt sct ct ucts ucct"
PARAMETERS = [
    {"enum": [1, 2], "default": 1},
    {"type": ["string", "null"], "description": None},
    {"oneOf": [{"type": "integer", "default": 3}, {"type": "object"}], "default": 3},
    {"type": "array", "items": [{"type": "string"}]},
    {"type": "object", "properties": {"home": {"type": "string"}}},
    {"$ref": "#"},
    True,
]


def tool(parameter):
    return Tool("run", "Runs it.", {"type": "object", "properties": {"level": parameter}})


def history(letters):
    roles = {"s": "system", "u": "user", "a": "assistant", "t": "tool"}
    messages, id = [], None
    for number, letter in enumerate(letters):
        text = f"Text{number}x"
        if letter in "cC":
            id = f"call{number}"
            calls = (ToolCall(id, "run", json.dumps({"level": text})),)
            messages.append(Message("assistant", f"Text9{number}x" * (letter == "C"), None, calls))
        else:
            messages.append(
                Message(roles[letter], text, tool_call_id=id if letter == "t" else None)
            )
    return Chat(tuple(messages), (tool({"type": "string"}),) * bool(set(letters) & set("cCt")))


@pytest.mark.parametrize("name", [*OWN, *SHARED])
def test_odd_histories_and_schemas_are_served_whole(name):
    source = OWN.get(name) or (VENDOR_TEMPLATES / f"{name}.jinja").read_text(encoding="utf-8")
    format = model_for(source).format
    for letters in HISTORIES.split():
        chat = history(letters)
        said, rendered = (
            set(re.findall(r"Text\d+x", text))
            for text in (repr(chat.messages), format.prompt_text(chat))
        )
        assert rendered == said, letters
    for parameter in PARAMETERS:
        assert "Runs it." in format.prompt_text(ask(tools=(tool(parameter),))), parameter


def test_only_the_tool_that_fails_is_simplified_and_its_schema_still_counts():
    model = vendor("gpt-oss")
    fine = Tool("other", "", {"properties": {"unit": {"type": "string", "enum": ["m", "ft"]}}})
    chat = ask(tools=(fine, tool({"enum": [1, 2], "default": 1})))
    text = model.format.prompt(chat).text
    assert "[1, 2]" in text
    assert model.format.prompt(ask(tools=(fine,))).text.partition("ft")[0] in text
    turn = Message("assistant", "", "Hm.", (call("run", level=2),))
    assert meaning(parse(model, chat, written(model, chat, turn))) == [("run", {"level": 2})]


def test_a_chat_that_the_template_takes_is_left_alone():
    assert custom(TURNS).format.prompt(history("s")).text == "<|im_start|>system\nText0x<|im_end|>"


def test_a_template_of_parts_gets_the_text_itself():
    assert custom(PARTS).format.prompt(history("su")).text == "system: Text0x;\nuser: Text1x;\n"


def test_a_template_that_loses_the_users_text_is_refused_at_load():
    with pytest.raises(ModelError, match=r"leaves out the user's message.*--chat-template"):
        custom("{% for m in messages %}{{ m.role }}: {{ m.value }}{% endfor %}")


@pytest.mark.parametrize("name", ["llama", "mistral"])
def test_text_beside_sampled_calls_stands_before_them(name):
    model, chat = vendor(name), ask(tools=(tool({"type": "string"}),))
    calls = written(model, chat, Message("assistant", tool_calls=(call("run", level="x"),)))
    turn = Message("assistant", "Let me see.", tool_calls=parse(model, chat, calls).tool_calls)
    text = model.format.prompt(extend(chat, turn, *results(turn))).text
    assert re.search(rf"Let me see\.\s?{re.escape(calls)}", text)
    assert "\ufdd1" not in text


def test_a_tool_that_is_printed_with_repr_keeps_its_escapes():
    model = custom(
        "{% for tool in tools or [] %}{{ tool | string }}{% endfor %}"
        '{{ \'<tool_call>\\n{"name": <name>, "arguments": <object>}\\n</tool_call>\' }}' + TURNS
    )
    prompt = model.format.prompt(ask(tools=(Tool("run", r"Ends at <|im_end|>, not \ufdd0"),)))
    assert r"'Ends at <|im_end|>, not \\ufdd0'" in prompt.text
    assert prompt.tokens.count(model.tokenizer.added["<|im_end|>"]) == 1
