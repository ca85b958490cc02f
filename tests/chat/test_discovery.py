"""Formats and thinking styles are learned from templates that ds4 has never seen."""

import logging
import shutil
from dataclasses import replace

import pytest

from ds4.chat.conversation import Message, ToolChoice
from ds4.cli.main import main
from scripts.template_sweep.checks import sweep
from scripts.template_sweep.vocabulary import model_for
from tests.chat.replies import TOOLS, ask, call, extend, feed, meaning, parse, results
from tests.chat.vendors import CHATML, Model, custom, write_folder
from tests.server.deployment import CITY, HELLO, WEATHER, deploy
from tests.support.script import Script
from tests.support.templates import MODEL_OPENS, own_template

EACH = "{%% for key, value in arguments.items() %%}%s{%% endfor %%}"
INVENTED = {
    "an object in tags": (
        "",
        '<|do|>{"tool": "{{ name }}", "input": {{ arguments | tojson }}}<|done|>',
        "\n",
        "",
    ),
    "a list with ids": (
        "<|acts|>[",
        '{"name": "{{ name }}", "arguments": {{ arguments | tojson }}, "id": "{{ id }}"}',
        ", ",
        "]<|/acts|>",
    ),
    "a list that is not closed": (
        "[RUN][",
        '{"name": "{{ name }}", "parameters": {{ arguments | tojson }}}',
        ",",
        "]",
    ),
    "the name as a key": (
        "<|use|>[",
        '{"{{ name }}": {{ arguments | tojson }}}',
        ", ",
        "]<|used|>",
    ),
    "objects on lines": (
        "<jobs>\n",
        '{"name": "{{ name }}", "arguments": {{ arguments | tojson }}}',
        "\n",
        "\n</jobs>",
    ),
    "tagged objects in a section": (
        "<jobs>\n",
        '<tool_call>\n{"name": "{{ name }}", "arguments": {{ arguments | tojson }}}\n</tool_call>',
        "\n",
        "\n</jobs>",
    ),
    "a head": ("", "<|to|>{{ name }}<|with|>{{ arguments | tojson }}<|sent|>", "", ""),
    "a head with ids": (
        "<|all|>",
        "<|id|>{{ id }}<|to|>{{ name }}<|with|>{{ arguments | tojson }}<|sent|>",
        "",
        "",
    ),
    "a head in a tag": ("", "<run={{ name }}>{{ arguments | tojson }}</run>", "", ""),
    "attributes": (
        "<x:batch>\n",
        '<job name="{{ name }}">\n'
        + EACH % '<arg name="{{ key }}">{{ bare(value) }}</arg>\n'
        + "</job>",
        "\n",
        "\n</x:batch>",
    ),
    "keys and values": (
        "",
        "<job>{{ name }}\n" + EACH % "<k>{{ key }}</k>\n<v>{{ bare(value) }}</v>\n" + "</job>",
        "\n",
        "",
    ),
    "values as Python prints them": (
        "",
        "<x:call>\n<function={{ name }}>\n"
        + EACH % "<parameter={{ key }}>{{ value }}</parameter>\n"
        + "</function>\n</x:call>",
        "\n",
        "",
    ),
    "python": (
        "<calls>",
        "{{ name }}(" + EACH % "{{ key }}={{ value | tojson }}{{ ', ' if not loop.last }}" + ")",
        "\n",
        "</calls>",
    ),
    "unquoted keys": (
        "",
        "<|go|>call:{{ name }}{{ '{' }}"
        + EACH
        % "{{ key }}:{{ '<q>' ~ value ~ '<q>' if value is string else value | tojson }}"
        "{{ ',' if not loop.last }}" + "}<|gone|>",
        "",
        "",
    ),
}
TURN = Message("assistant", tool_calls=(call(city="Oslo", days=2),))
OBJECT = '{"name": "get_weather", "arguments": {"city": "Oslo", "days": 2}}'


def invented(before="", written="", between="", after="", thought=()):
    macro = f"{{% macro write_call(name, arguments, id) %}}{written}{{% endmacro %}}"
    variables = {"before": before, "between": between, "after": after, "thought": thought}
    return macro + own_template("invented", **variables)


def plain(offer="", like=CHATML, thinks=False):
    return custom(own_template("plain", offer=offer, thinks=thinks), like)


def history_after(model, chat, turn, *more):
    return model.format.prompt(extend(chat, turn, *results(turn), *more)).text


@pytest.mark.parametrize("name", INVENTED)
def test_a_written_format_is_learned(name):
    result = sweep(invented(*INVENTED[name]))
    assert (result.failures, result.origin) == ({}, "written by the template")
    # Calls with ids that the model made up are written anew, so that the results match them.
    assert result.keeps_loop == ("with ids" not in name)


@pytest.mark.parametrize("name", INVENTED)
def test_a_learned_format_can_be_forced(name):
    model = model_for(invented(*INVENTED[name]))
    prompt = model.format.prompt(ask(tools=TOOLS, tool_choice=ToolChoice("required")))
    parser = model.format.parser(prompt, ())

    def allows(token):
        return parser.allowed()[token // 32] >> token % 32 & 1

    assert not allows(model.encode("Sure")[0])
    format = prompt.plan.calls
    one = format.open + format.write_call("get_weather", {"city": "Oslo"}, "id") + format.close
    text = format.section_open + one + format.separator + one + format.section_close
    for token in model.encode(text):
        assert allows(token), model.format.decode([token])
        parser.push(token)
    parser.finish(True)
    assert meaning(parser.message()) == [("get_weather", {"city": "Oslo"})] * 2


def test_a_format_that_cannot_be_read_back_gives_way_to_ds4s():
    yaml = "- {{ name }}:\n" + EACH % "    {{ key }}: {{ value }}\n"
    template = invented("<plan>\n", yaml, "", "</plan>")
    result = sweep(template)
    assert (result.failures, result.origin) == ({}, "described by ds4")
    assert "Tools on offer" not in custom(template).format.prompt(ask(tools=TOOLS)).text


def test_a_template_that_escapes_values_is_not_taken_for_one_that_writes_them_bare():
    before, written, *rest = INVENTED["attributes"]
    escaping = written.replace("bare(value)", "bare(value) | replace('&', '&amp;')")
    assert sweep(invented(before, escaping, *rest)).origin == "described by ds4"


@pytest.mark.parametrize(
    ("tokens", "origin"), [("<|all|>", "written by the template"), ("", "described by ds4")]
)
def test_a_template_that_opens_only_its_first_calls_is_not_left_to_write_them(tokens, origin):
    opener = "{{ '<|all|>' if loop.first and not seen.called }}{% set seen.called = true %}"
    template = invented(*INVENTED["a head"]).replace(
        "{{ before if loop.first else between }}", opener
    )
    model = custom(template, replace(CHATML, unflagged=tokens))
    text = history_after(model, extend(ask(tools=TOOLS), TURN, *results(TURN)), TURN)
    assert model.format.capabilities.tools.origin == origin
    assert text.count(f"assistant\n{tokens or '<tool_call>'}") == 2


def test_a_word_that_leads_every_answer_goes_into_the_prompt():
    template = invented().replace(
        "{{ m.content }}", "{{ 'all\n' if m.role == 'assistant' }}{{ m.content }}"
    )
    assert custom(template).format.prompt(ask()).text.endswith("assistant\nall\n")


def test_ids_are_cut_to_the_length_that_a_template_demands():
    before, written, *rest = INVENTED["a list with ids"]
    strict = "{{ raise_exception('Nine') if id | length != 9 }}" + written
    assert '"id": "abcdefghi"' in history_after(
        custom(invented(before, strict, *rest)), ask(), TURN
    )


@pytest.mark.parametrize(
    ("offer", "reply"),
    [
        (
            'Use <do></do>:\n<do>\n{"name": <tool>, "arguments": <json>}\n</do>',
            f"<do>\n{OBJECT}\n</do>",
        ),
        ('<ACT>[{"name": "a", "arguments": "b"}, ...]</ACT>', f"<ACT>[{OBJECT}]</ACT>"),
        ('<all>\n{"name": N, "arguments": A}\n...\n</all>', f"<all>\n{OBJECT}\n</all>"),
        ('<run=some_tool>{"a": "b"}</run>', '<run=get_weather>{"city": "Oslo", "days": 2}</run>'),
        (
            "List of tools: ",
            '<|tool_call_start|>[get_weather(city="Oslo", days=2)]<|tool_call_end|>',
        ),
    ],
)
def test_a_format_that_is_only_described_is_read_and_written(offer, reply):
    model, chat = plain(offer), ask(tools=TOOLS)
    message = parse(model, chat, f"One moment.\n{reply}")
    assert (message.content, meaning(message)) == ("One moment.", meaning(TURN))
    text = history_after(model, chat, TURN)
    assert f"assistant\n{reply}<|im_end|>\n<|im_start|>tool\nSunny" in text
    assert "## Tools" not in text


@pytest.mark.parametrize(
    ("tokens", "start"),
    [
        ("<|tool_call_start|> <|tool_call_end|>", "<|tool_call_start|>[get"),
        ("<|tool_call|>", "<|tool_call|>[{"),
    ],
)
def test_a_vocabulary_can_give_the_format_away(tokens, start):
    model = plain(like=replace(CHATML, unflagged=tokens))
    assert start in history_after(model, ask(tools=TOOLS), TURN)


def test_ds4_describes_tools_to_a_template_that_has_none():
    text = history_after(plain(), ask(tools=TOOLS), TURN, Message("user", "Thanks"))
    system, _, rest = text.partition("<|im_start|>user")
    assert "Looks the weather up." in system
    assert '<tool_call>\n{"name": "tool_name"' in system
    assert rest.endswith(
        f"assistant\n<tool_call>\n{OBJECT}\n</tool_call><|im_end|>\n"
        "<|im_start|>user\n<tool_response>\nSunny\n</tool_response>\nThanks<|im_end|>\n"
        "<|im_start|>assistant\n"
    )


@pytest.mark.parametrize("think", [True, False])
def test_a_thought_stays_until_the_loop_ends_though_the_template_cuts_thoughts(think):
    model, chat = plain(thinks=True), ask(tools=TOOLS, think=think)
    prompt = model.format.prompt(chat)
    thought = "<think>\nHm, rain?\n</think>\n" if think else ""
    sampled = model.encode(f"{thought}<tool_call>{OBJECT.replace(' ', '')}\n</tool_call>")
    turn = feed(model.format.parser(prompt, ()), sampled)
    later = model.format.prompt(extend(chat, turn, *results(turn)))
    assert later.tokens[: len(prompt.tokens) + len(sampled)] == prompt.tokens + sampled
    closed = history_after(model, chat, turn, Message("assistant", "Dry."), Message("user", "Oh"))
    assert "rain?" not in closed


@pytest.mark.parametrize(
    "markers",
    [
        ("<|muse|>", "<|speak|>"),
        ("[PONDER]\n", "\n[/PONDER]\n"),
        ("<|a|>mind<|b|>", "<|c|>mind<|b|>"),
    ],
)
def test_a_thinking_style_is_learned_from_the_history(markers):
    model = model_for(invented(*INVENTED["a head"], thought=markers))
    assert model.format.thinks
    message = parse(model, ask(), f"{markers[0]}Hm{markers[1]}Four")
    assert (message.reasoning, message.content) == ("Hm", "Four")


def test_a_marker_before_each_answer_is_learned_with_the_style():
    headed = "{{ '<|say|>' if m.role == 'assistant' and m.content }}{{ m.content }}"
    template = invented(*INVENTED["a head"], thought=("<|muse|>", "<|done|>"))
    model = model_for(template.replace("{{ m.content }}", headed))
    assert model.format.prompt(ask(think=False)).text.endswith("<|muse|><|done|><|say|>")
    message = parse(model, ask(), "<|muse|>Hm<|done|><|say|>Four")
    assert (message.reasoning, message.content) == ("Hm", "Four")


def test_apriels_style_is_known_by_its_words():
    model = custom("Reason, then write [BEGIN FINAL RESPONSE].\n" + invented())
    reply = "Here are my reasoning steps:\nHm\n[BEGIN FINAL RESPONSE]\nFour[END FINAL RESPONSE]"
    message = parse(model, ask(), reply)
    assert (message.reasoning, message.content) == ("Hm", "Four")


@pytest.mark.parametrize(
    "markers", ["<|inner_prefix|> <|inner_suffix|>", "<|START_THOUGHT|> <|END_THOUGHT|>"]
)
@pytest.mark.parametrize("switch", ["", "{{ 'Deliberate.' if enable_thinking }}"])
def test_markers_in_the_vocabulary_are_read_and_a_switch_shows_that_the_model_thinks(
    markers, switch
):
    model = custom(switch + invented(), replace(CHATML, unflagged=markers))
    assert model.format.thinks == bool(switch)
    assert parse(model, ask(), markers.replace(" ", "Hm") + "Four").reasoning == "Hm"


def test_a_prompt_that_opens_the_thought_is_paired_with_the_vocabularys_closing_marker():
    template = invented() + "{{ '<my_think>' if add_generation_prompt }}"
    model = custom(template, replace(CHATML, unflagged="<my_think> </my_think>"))
    assert model.format.thinks
    assert parse(model, ask(), "Hm</my_think>Four").content == "Four"


def test_a_thinking_style_is_learned_from_the_prompt():
    rules = "Reason between <my:think> and </my:think>.\n"
    message = parse(custom(rules + invented()), ask(), "<my:think>Hm</my:think>Four")
    assert (message.reasoning, message.content) == ("Hm", "Four")


@pytest.mark.parametrize(
    ("name", "thinks"),
    [("Some-1B-Instruct", False), ("Some-Non-Thinking", False), ("Some-1B-Thinking", True)],
)
def test_where_a_template_only_cuts_old_thoughts_the_name_decides(name, thinks, tmp_path):
    folder = write_folder(CHATML, own_template("plain", offer="", thinks=False))
    model = Model(shutil.copytree(folder, tmp_path / name))
    assert model.format.thinks == thinks
    assert ("<think>" in model.format.prompt(ask(think=False)).text) == thinks
    assert parse(model, ask(), "<think>Hm</think>Four").reasoning == "Hm"


@pytest.fixture(scope="module")
def without_tools(tiny_model):
    template = replace(MODEL_OPENS, text=own_template("plain", offer="", thinks=True))
    return tiny_model(template=template, script=Script(call=("get_weather", CITY)))


def test_a_served_loop_in_ds4s_format_computes_only_the_result(without_tools, caplog):
    tools = [{"type": "function", "function": WEATHER}]
    with caplog.at_level(logging.INFO, "ds4"), deploy(without_tools, rebuild="lazy") as server:
        first = server.post("/v1/chat/completions", tools=tools)
        turn = first["choices"][0]["message"]
        result = {"role": "tool", "tool_call_id": turn["tool_calls"][0]["id"], "content": "Rain"}
        second = server.post("/v1/chat/completions", tools=tools, messages=[*HELLO, turn, result])
    cached = second["usage"]["prompt_tokens_details"]["cached_tokens"]
    assert cached >= first["usage"]["total_tokens"] - 1
    assert "Thinking: yes, between <think> and </think>" in caplog.text
    assert "</tool_call> (described by ds4)" in caplog.text


def test_the_doctor_names_the_thinking_style_and_the_tool_format(without_tools, capsys):
    main(["doctor", "-m", str(without_tools.path), "--kernels", "off"])
    report = capsys.readouterr().out
    assert "yes, between <think> and </think>" in report
    assert '<tool_call> {"name": "NAME"' in report
