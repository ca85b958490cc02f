import sys
from functools import cache

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ds4.chat.output import scanner
from ds4.chat.output.deltas import Text
from tests.chat.replies import TOOLS, ask, feed, parse, raw_parser
from tests.chat.vendors import custom, vendor


@cache
def plain():
    return custom(None)


def test_a_character_spread_over_tokens_arrives_whole():
    parser = raw_parser(plain(), ())
    assert [parser.push(token) for token in plain().spell("€")] == [[], [], [Text("€")]]


def test_a_limit_inside_a_character_drops_it_and_a_stray_byte_is_replaced():
    model = plain()
    start, middle, _ = model.spell("€")
    a = model.spell("a")[0]
    assert feed(raw_parser(model, ()), [a, start, middle], ended=False).content == "a"
    assert feed(raw_parser(model, ()), [a, middle, a, start]).content == "a\ufffda\ufffd"


def test_an_id_that_only_pads_the_output_layer_is_no_text():
    model = plain()
    assert feed(raw_parser(model, ()), [model.vocabulary - 1]).content == ""


def test_a_stop_string_inside_a_token_cuts_it():
    model = plain()
    (token,) = model.encode(" weather")
    parser = raw_parser(model, ["at"])
    assert parser.push(token) == [Text(" we")]
    assert (parser.done, parser.stop_string, parser.finish(True)) == (True, "at", [])


@settings(max_examples=150, deadline=None, derandomize=True)
@given(
    st.lists(st.sampled_from(["the", " user", "e", " ", "\n", "€", "th"])).map("".join),
    st.lists(st.text("the us\n€", min_size=1, max_size=4), max_size=3),
)
def test_text_ends_before_the_first_stop_string_however_it_is_cut(text, stop):
    matches = [(text.find(each) + len(each), text.find(each)) for each in stop if each in text]
    expected = text[: min(matches)[1]] if matches else text
    for tokens in (plain().encode(text), plain().spell(text)):
        assert feed(raw_parser(plain(), stop), tokens).content == expected


def test_a_stop_string_is_ignored_in_reasoning():
    message = parse(plain(), ask(), "<think>a\n\nb</think>\n\nc\n\nd", stop=["\n\n"])
    assert (message.reasoning, message.content) == ("a\n\nb", "c")


def test_a_completion_has_no_reasoning():
    text = "<think>a</think> b"
    assert feed(raw_parser(plain(), ()), plain().encode(text)).content == text


@pytest.mark.parametrize(
    ("start", "repeated"),
    [
        ("", "word </thi "),
        ("", " \n"),
        ("</think>Yes", " \n"),
        ("</think>", "<tool_call> no "),
        ("</think><tool_call>\n<function=", "xy"),
        ("</think><tool_call>\n<function=get_weather>\n<parameter=city>\n", "a</parameter> "),
        ("</think><tool_call>\n<function=get_weather>\n<parameter=hours>\n", "1, "),
    ],
)
def test_the_work_for_a_token_does_not_grow_with_the_reply(start, repeated):
    model = vendor("qwen3.5")

    def work(count):
        """Calls into the scanner, and the characters that each had before it."""
        total = 0

        def tally(frame, event, _):
            nonlocal total
            if event == "call" and frame.f_code.co_filename == scanner.__file__:
                total += 1 + len(getattr(frame.f_locals.get("self"), "_buffer", ""))

        parser = model.format.parser(model.format.prompt(ask(tools=TOOLS)), ["STOP"])
        tokens = model.encode(start + repeated * count)
        sys.setprofile(tally)
        try:
            feed(parser, tokens)
        finally:
            sys.setprofile(None)
        return total

    assert work(1200) < 4.5 * work(300)
