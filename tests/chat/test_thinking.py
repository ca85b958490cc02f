from dataclasses import replace

import pytest

from ds4.chat.conversation import Message
from tests.chat.replies import TOOLS, ask, extend, feed, parse
from tests.chat.vendors import THINKERS, VENDORS, custom, vendor

OPENED = ("", "</think>")
TAGS = ("<think>\n", "\n</think>\n\n")
MARKUP = {
    "qwen3": TAGS,
    "qwen3.5": ("", "\n</think>\n\n"),
    "smollm3": TAGS,
    "r1": ("", "\n</think>\n\n"),
    "v3.1": OPENED,
    "v3.2": OPENED,
    "v4": OPENED,
    "glm4.6": ("\n<think>", "</think>\n"),
    "glm4.7": OPENED,
    "ministral": ("[THINK]", "[/THINK]"),
    "kimi": ("<think>", "</think>"),
    "gemma4": ("<|channel>thought\n", "\n<channel|>"),
    "gpt-oss": (
        "<|channel|>analysis<|message|>",
        "<|end|><|start|>assistant<|channel|>final<|message|>",
    ),
}
ALWAYS_THINKS = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n<think>\n{% endif %}"
)


@pytest.mark.parametrize("name", VENDORS)
def test_which_models_think(name):
    assert vendor(name).format.thinks == (name in MARKUP)


@pytest.mark.parametrize("name", THINKERS)
def test_reasoning_is_told_from_the_answer(name):
    before, after = MARKUP[name]
    message = parse(vendor(name), ask(), f"{before}Is 1 < 2?\n\nJa €{after}It is.\n")
    assert (message.reasoning, message.content) == ("Is 1 < 2?\n\nJa €", "It is.\n")


@pytest.mark.parametrize("name", THINKERS)
def test_off_changes_the_prompt_and_the_reply_is_the_answer(name):
    model = vendor(name)
    assert model.format.prompt(ask(think=False)).text != model.format.prompt(ask()).text
    assert model.format.prompt(ask(budget=0)) == model.format.prompt(ask(think=False))
    assert parse(model, ask(think=False), "It is.") == Message("assistant", "It is.")


def test_the_default_can_be_off_and_a_model_that_always_thinks_gets_an_empty_thought():
    format = custom(ALWAYS_THINKS, think=False).format
    assert format.prompt(ask()).text.endswith("assistant\n<think>\n\n</think>\n\n")
    assert format.prompt(ask(think=True)).text.endswith("assistant\n<think>\n")


@pytest.mark.parametrize("name", ["qwen3", "qwen3.5", "gemma4", "ministral"])
def test_a_tag_quoted_after_the_answer_began_is_text(name):
    before, after = MARKUP[name]
    answer = f"Write {before or '<think>'}so{after}there"
    assert parse(vendor(name), ask(), f"{before}Hm{after}{answer}").content == answer
    assert parse(vendor(name), ask(think=False), answer).content == answer


@pytest.mark.parametrize("name", THINKERS)
@pytest.mark.parametrize("ended", [True, False])
def test_an_open_thought_is_also_the_answer_unless_a_limit_cut_it(name, ended):
    model = vendor(name)
    parser = model.format.parser(model.format.prompt(ask()), ())
    message = feed(parser, model.encode(MARKUP[name][0] + "It is 4."), ended=ended)
    assert (message.reasoning, message.content) == ("It is 4.", "It is 4." if ended else "")
    assert not parser.completed


@pytest.mark.parametrize("name", THINKERS)
def test_a_budget_closes_the_thought_once(name):
    model = vendor(name)
    parser = model.format.parser(model.format.prompt(ask(budget=5)), ())
    for token in model.encode(MARKUP[name][0]):
        assert not parser.take_forced()
        parser.push(token)
    while not (forced := parser.take_forced()):
        parser.push(model.spell("x")[0])
    for token in forced:
        assert not parser.take_forced()
        parser.push(token)
    assert not parser.take_forced()
    for token in model.encode("Done"):
        parser.push(token)
    parser.finish(True)
    assert (parser.message().content, parser.reasoning_tokens) == ("Done", 5)
    assert set(parser.message().reasoning) == {"x"}
    assert parser.completed


def test_a_budget_waits_for_the_end_of_a_character():
    model = custom(ALWAYS_THINKS)
    parser = model.format.parser(model.format.prompt(ask(budget=1)), ())
    forced = []
    for token in model.spell("€"):
        parser.push(token)
        forced.append(bool(parser.take_forced()))
    assert forced == [False, False, True]


def test_harmony_is_sent_to_its_answer_if_it_thinks_again_past_the_budget():
    model = vendor("gpt-oss")
    parser = model.format.parser(model.format.prompt(ask(budget=1, tools=TOOLS)), ())
    closings = []
    for text in ("<|channel|>analysis<|message|>x", "<|channel|>analysis<|message|>"):
        for token in model.encode(text):
            parser.push(token)
        closings.append(model.format.decode(forced := parser.take_forced()))
        for token in forced:
            parser.push(token)
    assert closings == ["<|end|><|start|>assistant", MARKUP["gpt-oss"][1]]


@pytest.mark.parametrize(
    ("name", "effort", "expected"),
    [
        ("gpt-oss", None, "Reasoning: medium"),
        ("gpt-oss", "minimal", "Reasoning: low"),
        ("gpt-oss", "max", "Reasoning: high"),
        ("v4", "high", "Absolute maximum"),
        ("v4", "xhigh", "Beyond maximum"),
        ("v4", "low", "<｜begin▁of▁sentence｜><｜User｜>"),
    ],
)
def test_effort_becomes_a_level_that_the_template_takes(name, effort, expected):
    assert expected in vendor(name).format.prompt(ask(effort=effort)).text


@pytest.mark.parametrize("name", THINKERS)
def test_reasoning_echoed_in_tags_renders_as_reasoning(name):
    def prompt(turn):
        chat = extend(ask(), turn, Message("user", "And?"))
        return vendor(name).format.prompt(chat).tokens

    inline = prompt(Message("assistant", "<think>\nHm\n</think>\n\nYes"))
    assert inline == prompt(Message("assistant", "Yes", "Hm"))


@pytest.mark.parametrize("name", VENDORS)
def test_an_answer_can_be_continued(name):
    chat = replace(extend(ask(), Message("assistant", "It is ")), continue_last=True)
    assert vendor(name).format.prompt(chat).text.endswith("It is ")
    assert parse(vendor(name), chat, " four") == Message("assistant", " four")


@pytest.mark.parametrize("name", THINKERS)
def test_a_thought_can_be_continued(name):
    chat = replace(extend(ask(), Message("assistant", "<think>First,")), continue_last=True)
    assert vendor(name).format.prompt(chat).text.endswith("First,")
    message = parse(vendor(name), chat, f" add{MARKUP[name][1]}Four")
    assert (message.reasoning, message.content) == (" add", "Four")


@pytest.mark.parametrize("name", ["qwen3", "smollm3", "gemma4", "gpt-oss", "ministral"])
def test_a_request_that_asks_for_thinking_gets_its_thought_opened(name):
    model = vendor(name)
    default, asked = (model.format.prompt(ask(think=think)) for think in (None, True))
    style = asked.plan.style
    assert (default.plan.start, asked.plan.start) == ("fresh", "thinking")
    assert asked.text.removeprefix(default.text).rstrip() == style.open
    reply = parse(model, ask(think=True), f"Hmm{style.end(may_call=False)}Four.")
    assert (reply.reasoning, reply.content) == ("Hmm", "Four.")


def test_no_thought_is_opened_for_a_model_that_does_not_think():
    format = vendor("qwen3-coder").format
    assert format.prompt(ask(think=True)).text == format.prompt(ask()).text
