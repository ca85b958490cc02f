from dataclasses import replace

import pytest

from ds4.chat.conversation import Chat, Message, Tool, ToolCall
from ds4.chat.prompt.entries import tool_entry
from ds4.errors import ModelError, RequestError
from tests.chat.replies import TOOLS, ask, call, extend, results
from tests.chat.vendors import CALLERS, NOW, VENDORS, custom, vendor

HISTORY = [
    ("system", "Be brief. Use <table> tags."),
    ("user", "Grüß dich!\n\n  [1] < 2"),
    ("assistant", "Hello."),
    ("user", "What now?"),
]
NO_SYSTEM = (
    "{% for m in messages %}{% if m.role == 'system' %}{{ raise_exception('No system role') }}"
    "{% endif %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>{% endfor %}"
)


def chat_of(*pairs, **fields):
    return Chat(tuple(Message(role, text) for role, text in pairs), **fields)


def control_tokens(model, prompt):
    added = set(model.tokenizer.added.values())
    return [model.format.decode([token]) for token in prompt.tokens if token in added]


@pytest.mark.parametrize("name", VENDORS)
@pytest.mark.parametrize("tools", [(), TOOLS])
def test_an_ordinary_prompt_has_the_tokens_that_transformers_gives(name, tools, monkeypatch):
    if name in ("smollm3", "r1", "v3.1"):  # These templates do not list tools.
        tools = ()
    frozen = type("Frozen", (), {"now": staticmethod(lambda: NOW)})
    monkeypatch.setattr("transformers.utils.chat_template_utils.datetime", frozen)
    model, chat = vendor(name), chat_of(*HISTORY, tools=tools)
    expected = model.reference.apply_chat_template(
        [{"role": role, "content": text} for role, text in HISTORY],
        tools=[tool_entry(tool) for tool in tools] or None,
        add_generation_prompt=True,
        enable_thinking=True,
        return_dict=False,
    )
    prompt = model.format.prompt(chat)
    assert prompt.tokens == expected
    assert (prompt.text, model.format.count(chat)) == (model.format.decode(expected), len(expected))


@pytest.mark.parametrize("name", VENDORS)
def test_the_spelling_of_a_control_token_stays_text(name):
    model = vendor(name)
    framing = {text for text in model.tokenizer.added if text != "<table>"}
    used = sorted(text for text in framing if text in model.format.template.source)
    spellings = "x" + "".join([*used, *model.tokenizer.special]) + "\ufdd05\ufdd1\ufdd0x"

    def prompt(text):
        schema = {"properties": {text: {"type": "string", "description": text}}}
        tools = (Tool("tool", text, schema),) if name in CALLERS else ()
        turn = Message("assistant", "", text, (call("tool", **{text: text}),))
        messages = [("system", text), ("user", text), ("assistant", text), ("user", text)]
        chat = extend(chat_of(*messages, tools=tools), turn, *results(turn, text))
        return model.format.prompt(chat)

    hostile, harmless = prompt(spellings), prompt("QQQ")
    assert control_tokens(model, hostile) == control_tokens(model, harmless)
    assert model.format.decode(hostile.tokens) == hostile.text
    assert hostile.text.replace('\\"', '"') == harmless.text.replace("QQQ", spellings).replace(
        '\\"', '"'
    )


def test_a_raw_prompt_parses_control_tokens_and_gets_one_bos():
    model = vendor("llama")
    bos, end = (model.tokenizer.token_id(name) for name in ("<|begin_of_text|>", "<|eot_id|>"))
    assert model.format.raw_prompt("<|eot_id|>").tokens == [bos, end]
    assert model.format.raw_prompt("<|begin_of_text|><|eot_id|>").tokens == [bos, end]


def test_half_a_surrogate_pair_is_served():
    format = custom(None).format
    for prompt in (format.prompt(ask("a\ud83db")), format.raw_prompt("a\ud83db")):
        assert "a\ufffdb" in prompt.text
        assert format.decode(prompt.tokens) == prompt.text


@pytest.mark.parametrize("name", VENDORS)
def test_leading_system_messages_merge_and_later_ones_stay_in_place(name):
    format = vendor(name).format
    start = chat_of(("system", "Rule1"), ("system", "Rule2"), *HISTORY[1:3])
    late = format.prompt(extend(start, Message("system", "Rule3"), Message("user", "Next"))).text
    places = [late.index(text) for text in ("Rule1\n\nRule2", "Hello.", "Rule3", "Next")]
    assert places == sorted(places)
    without = format.prompt(extend(start, Message("user", "Next"))).text
    assert late[: places[1]] == without[: places[1]]


@pytest.mark.parametrize(("name", "role"), [("qwen3", "system"), ("qwen3.5", "user")])
def test_a_late_system_message_is_user_text_only_where_it_is_refused(name, role):
    text = vendor(name).format.prompt(extend(ask(), Message("system", "Late"))).text
    assert f"<|im_start|>{role}\nLate" in text


@pytest.mark.parametrize("name", VENDORS)
def test_every_template_takes_an_unruly_history_and_loses_no_text(name):
    turn = Message("assistant", "", None, (call(id="a", city="Text4"), call(id="b", city="Text5")))
    chat = extend(
        chat_of(("assistant", "Text1"), ("user", "Text2"), ("user", "Text3")),
        turn,
        Message("tool", "Text6", tool_call_id="a"),
        Message("tool", "Text7", tool_call_id="b"),
        Message("system", "Text8"),
        Message("assistant", ""),
        Message("user", "Text9"),
    )
    text = vendor(name).format.prompt(chat).text
    assert [text.count(f"Text{number}") for number in range(1, 10)] == [1] * 9


def test_without_a_system_role_the_rules_open_the_first_user_message():
    text = custom(NO_SYSTEM).format.prompt(chat_of(("system", "Rules"), ("user", "Hi"))).text
    assert text == "<|im_start|>user\nRules\n\nHi<|im_end|>"


@pytest.mark.parametrize("name", CALLERS)
@pytest.mark.parametrize("arguments", ['{"city": "Os', "", "{", "[1]", "no json"])
def test_a_call_that_was_cut_is_accepted_as_history(name, arguments):
    turn = Message("assistant", tool_calls=(ToolCall("1", "get_weather", arguments),))
    text = vendor(name).format.prompt(extend(ask(tools=TOOLS), turn, *results(turn))).text
    assert "Sunny" in text
    assert ("Os" in text) == ("Os" in arguments)


@pytest.mark.parametrize("name", ["r1", "v3.1"])
def test_tools_are_described_where_the_template_writes_calls_but_lists_no_tools(name):
    model = vendor(name)
    prompt = model.format.prompt(ask(tools=TOOLS))
    assert "Looks the weather up." in prompt.text
    assert "<｜tool▁calls▁begin｜>" in control_tokens(model, prompt)


def test_the_date_comes_from_the_clock():
    assert "2031-05-17" in vendor("gpt-oss").format.prompt(ask()).text


def test_template_options_reach_the_template_as_text():
    model = custom("{{ greeting }}{{ messages[0].content }}{{ enable_thinking }}{{ thinking }}")
    options = {"greeting": "<|im_end|>", "enable_thinking": True, "thinking": True}
    prompt = model.format.prompt(replace(ask("!", think=False), template_options=options))
    assert (prompt.text, control_tokens(model, prompt)) == ("<|im_end|>!FalseFalse", [])


@pytest.mark.parametrize(
    ("chat", "field", "cause"),
    [
        (Chat(()), "messages", "empty"),
        (ask("bad"), "messages", "Not that word"),
        (ask(""), "messages", "empty prompt"),
        (ask(template_options={"messages": []}), "chat_template_kwargs", "messages"),
    ],
)
def test_a_refusal_names_the_field_and_the_cause(chat, field, cause):
    template = (
        "{% for m in messages %}{{ m.content }}"
        "{% if m.content == 'bad' %}{{ raise_exception('Not that word') }}{% endif %}{% endfor %}"
    )
    with pytest.raises(RequestError, match=cause) as raised:
        custom(template).format.prompt(chat)
    assert raised.value.field == field


def test_a_broken_template_fails_at_load():
    with pytest.raises(ModelError, match="line 2"):
        custom("\n{% for %}")


@pytest.mark.parametrize("target", ["messages", "messages[0]", "namespace()"])
def test_a_template_cannot_reach_python(target):
    model = custom("{{ " + target + ".__class__.__mro__ }}")
    with pytest.raises(RequestError, match="unsafe"):
        model.format.prompt(ask())
