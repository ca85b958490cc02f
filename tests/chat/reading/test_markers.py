"""No marker reaches the answer, unless the model is writing about it."""

import random
import re

import pytest

from ds4.chat.conversation import Message
from ds4.chat.output.loops import LOOP_TOKENS, LoopDetector
from tests.chat.reading.support import Reader, calls_text, outcome, reader
from tests.chat.replies import ask
from tests.chat.test_thinking import MARKUP
from tests.chat.vendors import CALLERS, Vendor, custom, vendor

TAGGED = [name for name in MARKUP if name != "gpt-oss"]
COHERE = (
    "{% for m in messages %}<|START_OF_TURN_TOKEN|><|{{ m.role | upper }}_TOKEN|>"
    "<|START_TEXT|>{{ m.content }}<|END_TEXT|><|END_OF_TURN_TOKEN|>{% endfor %}"
    "{% if add_generation_prompt %}<|START_OF_TURN_TOKEN|><|ASSISTANT_TOKEN|><|START_THINKING|>"
    "{% endif %}{# <|END_THINKING|> #}"
)


def plain(name, start="fresh"):
    return Reader(vendor(name), ask(), start=start)


@pytest.mark.parametrize("name", TAGGED)
def test_a_thought_that_is_closed_twice_leaves_no_marker(name):
    read = plain(name, "thinking")
    close = read.plan.style.close
    assert read(f"Hm{close}\n\n{close}\n\nFour.") == Message("assistant", "Four.", "Hm")
    assert read(f"Hm{close}So 4.\n{close}Four.").content == "So 4.\nFour."
    assert read(f"Hm{close}Four.{close}").content == "Four."


@pytest.mark.parametrize("name", TAGGED)
def test_a_second_thought_is_reasoning(name):
    read = plain(name, "thinking")
    open, close = read.plan.style.open, read.plan.style.close
    message = read(f"Hm.{close}{open}\nAgain.{close}Four.")
    assert message == Message("assistant", "Four.", "Hm.Again.")


@pytest.mark.parametrize("name", MARKUP)
def test_a_closing_marker_in_code_does_not_end_the_thought(name):
    read = plain(name, "thinking")
    close = read.plan.style.close
    for thought in (
        f"It ends at `{close}`, so",
        f"See `a {close} b` so",
        f"So:\n```\n{close}\n```\nOk",
    ):
        assert read(thought + MARKUP[name][1] + "Four.") == Message("assistant", "Four.", thought)


@pytest.mark.parametrize("name", MARKUP)
@pytest.mark.parametrize("thought", ["It`s 4.", "The key `", "So:\n```python\nprint(4)"])
@pytest.mark.parametrize("answer", ["Four.", "Use `4`.", "So:\n```python\nprint(4)\n```"])
def test_code_that_is_never_closed_does_not_hide_the_answer(name, thought, answer):
    message = plain(name, "thinking")(thought + MARKUP[name][1] + answer)
    assert message == Message("assistant", answer, thought)


def test_a_budget_closes_a_thought_inside_code():
    model = vendor("qwen3.5")
    parser = model.format.parser(model.format.prompt(ask(budget=4)), ())
    for token in model.spell("```\n"):
        parser.push(token)
    for token in [*parser.take_forced(), *model.encode("Four:\n```\n4\n```")]:
        parser.push(token)
    parser.finish(True)
    assert parser.message() == Message("assistant", "Four:\n```\n4\n```", "```")


@pytest.mark.parametrize("opener", ["thought\n", "<|channel>", "<|channel>thought\n"])
def test_gemma_may_leave_out_half_of_its_opening_marker(opener):
    assert plain("gemma4")(f"{opener}Hm<channel|>Done.") == Message("assistant", "Done.", "Hm")


def test_the_tokens_around_coheres_answer_are_dropped():
    markers = " ".join(re.findall(r"<\|\w+\|>", COHERE)) + " <|USER_TOKEN|>"
    like = Vendor(None, "<|END_OF_TURN_TOKEN|>", markers)
    read = Reader(custom(COHERE, like), ask())
    message = read("Hmm<|END_THINKING|><|START_TEXT|>Four.<|END_TEXT|>")
    assert message == Message("assistant", "Four.", "Hmm")


@pytest.mark.parametrize("name", CALLERS)
def test_the_reply_ends_where_the_model_invents_a_turn(name):
    model, turns = vendor(name), (Message("assistant", "Four."), Message("user", "Thanks"))
    chat = ask(think=False)
    text = model.format.prompt(type(chat)((*chat.messages, *turns))).text
    invented = text.partition("Four.")[2]
    for stop in model.format.stop_ids.tokens:
        invented = invented.replace(stop.text, "") if len(stop.text) < 5 else invented
    first = min(model.tokenizer.added, key=lambda token: (invented + token).index(token))
    for rest in (invented, invented.removeprefix(first).lstrip()):
        if rest.startswith(tuple(model.tokenizer.added)):
            assert plain(name)(f"Four.{rest}").content == "Four."
            calls = calls_text(name, {"cmd": "ls"})
            assert outcome(reader(name)(calls + rest + calls)) == ("", [{"cmd": "ls"}])


@pytest.mark.parametrize(
    "text",
    [
        "The <|im_start|> token opens a turn.",
        "Write:\n```\n<|im_start|>user\nHi<|im_end|>\n```",
        'Use `</think>` or "</tool_call>".',
        "<table> and <s> are HTML.",
    ],
)
def test_a_marker_that_the_answer_is_about_is_kept(text):
    assert reader("qwen3")(text).content == text


@pytest.mark.parametrize(
    "text",
    [
        "Four.</tool_call>",
        "Four.<tool_call>",
        "Four.\n<tool_response>\n5",
        "<|im_start|>assistant\nFour.",
    ],
)
def test_other_stray_markers_are_dropped(text):
    assert reader("qwen3")(text).content.strip() == "Four."


def first_loop(tokens):
    detector = LoopDetector()
    for count, token in enumerate(tokens, 1):
        detector.push(token)
        if detector.looping:
            return count
    return None


@pytest.mark.parametrize(("period", "copies"), [(1, 1024), (7, 147), (100, 11), (900, 4)])
def test_a_loop_is_found_at_the_stated_threshold(period, copies):
    dice = random.Random(period)
    start, passage = ([dice.randrange(50_000) for _ in range(n)] for n in (300, period))
    assert first_loop(start + passage * copies) == 300 + max(LOOP_TOKENS, 4 * period)
    assert first_loop(start + passage * (copies - 1)) is None


def test_a_loop_whose_passage_repeats_parts_of_itself_is_found():
    line = list(range(40))
    assert first_loop([*line, 100, *line, 101, *line, 100, *line, 102] * 9)


def test_a_table_is_no_loop():
    rows = [f"| {n} | same | text | in | every | row | of | this | table |\n" for n in range(400)]
    assert first_loop("".join(rows).encode()) is None
