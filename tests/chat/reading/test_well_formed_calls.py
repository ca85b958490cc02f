"""The tolerance for slips costs a well-formed call nothing."""

import json
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ds4.chat.output import scanner
from ds4.chat.output.deltas import CallArguments, Text
from tests.chat.reading.support import FORMATS, STREAMING, calls_text, outcome, reader

ESCAPING = ["qwen3", "r1", "mistral", "gpt-oss", "llama", "python", "json-list"]
BITS = [
    "a",
    " ",
    "\n",
    '"',
    "'",
    "\\",
    ",",
    ":",
    "=",
    "}",
    "]",
    ")",
    "{",
    "[",
    "`",
    "```",
    "<",
    "é",
]
BITS += ["n", "cmd", '"n": ', ", n=", "// ", "# ", "\\u", "</tool_call>", "[TOOL_CALLS]", "<|end|>"]
TEXTS = st.lists(st.sampled_from(BITS), max_size=6).map("".join)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(-1e9, 1e9) | TEXTS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(TEXTS, inner, max_size=3),
    max_leaves=5,
)


@pytest.mark.parametrize("name", ESCAPING)
@settings(max_examples=30, deadline=None, derandomize=True, database=None)
@given(st.dictionaries(st.sampled_from(["cmd", "n", "paths", "env", "name", "id"]), VALUES))
def test_any_arguments_survive_a_format_that_escapes(name, arguments):
    text = calls_text(name, {"cmd": "MARK"})
    format = reader(name).plan.calls
    if name == "python":
        text = text.replace('cmd="MARK"', format.write_arguments(arguments))
    else:
        text = text.replace('{"cmd": "MARK"}', json.dumps(arguments))
    assert outcome(reader(name)(text)) == ("", [arguments])


@pytest.mark.parametrize("name", ["qwen3.5", "v4", "glm4.7", "gemma4"])
@settings(max_examples=30, deadline=None, derandomize=True, database=None)
@given(TEXTS, TEXTS)
def test_any_string_survives_a_format_that_does_not_escape(name, first, second):
    text = calls_text(name, {"cmd": "FIRST", "n": 3, "stdin": "SECOND"})
    text = text.replace("FIRST", first).replace("SECOND", second)
    assert outcome(reader(name)(text)) == ("", [{"cmd": first, "n": 3, "stdin": second}])


def test_json_arrives_as_the_model_spaced_it():
    arguments = '{\n  "cmd":"\\u00e9\\/" ,\n  "env": { "a" : [ 1.50,2e3 ] }\n}'
    text = f'<tool_call>{{"name": "run", "arguments": {arguments}}}</tool_call>'
    assert reader("qwen3")(text).tool_calls[0].arguments == arguments


@pytest.mark.parametrize("name", STREAMING)
def test_a_file_about_tool_calls_survives(name):
    example = calls_text(name, {"cmd": "ls", "n": 3})
    format = reader(name).plan.calls
    escapes = "\\n" in calls_text(name, {"cmd": "\n"})
    for file in (
        example,
        f"# Calls\n\n```\n{example}\n```\n\nOr two:\n{example}\n{example}\n",
        f"It ends with {' and '.join(format.closing)}, and starts with {format.openers[0]}.",
        f"It ends so:\n{format.close}{format.section_close}\nThe end.",
    ):
        text = calls_text(name, {"cmd": "FILE", "n": 1})
        text = text.replace("FILE", json.dumps(file)[1:-1] if escapes else file)
        assert outcome(reader(name)(text)) == ("", [{"cmd": file, "n": 1}])


def streamed(read, text):
    parser = read.model.format.parser(read.prompt, ())
    return [delta for token in read.model.spell(text) for delta in parser.push(token)]


@pytest.mark.parametrize("name", STREAMING)
def test_source_code_streams_while_it_is_written(name):
    code = 'd = {\'a\': 1, "b": [2, "c"]}\nprint("<div>", f(x), d)\n```sh\nls\n```\nthe last'
    text = calls_text(name, {"cmd": code + " line"}).partition(" line")[0]
    sent = "".join(d.text for d in streamed(reader(name), text) if isinstance(d, CallArguments))
    assert json.loads(sent + '"}') == {"cmd": code}


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize(
    "text", ["```python\nprint(1) # a", "[1] is a note", '{"a": 1, "b": 2} ok']
)
def test_an_answer_that_starts_like_a_call_still_streams(name, text):
    assert "".join(d.text for d in streamed(reader(name), text) if isinstance(d, Text)) == text


@pytest.mark.parametrize(
    ("name", "start", "repeated"),
    [
        ("qwen3.5", "", "<tool_call>\n<function=run>\n<parameter=cmd>\na\n</function>\n"),
        ("qwen3.5", "<think>", "<tool_call>\n<function=run>\n<parameter=cmd>\na "),
        ("qwen3.5", "<think>\n```\n", "</think> a "),
        ("qwen3.5", "", "a ` b <tool_call> ``\n\n"),
        ("qwen3.5", "<function=run><parameter=paths>", '["a" "b, '),
        ("qwen3", "", '<tool_call>{"name": "run", "arguments": {"cmd": "a}}</tool_call>'),
        ("qwen3", "", '<tool_call>{"arguments": {"a": "'),
        ("qwen3", '<tool_call>{"name": "run", "arguments": {"paths": [', '""a", '),
        ("qwen3", '<tool_call>{"name": "run", "arguments": {"cmd": "', ", \n"),
        ("qwen3", '<tool_call>{"name": "run", "arguments": {', '"paths": [["a"], '),
        ("gemma4", "<|tool_call>call:run{", 'cmd:<|"|>a,'),
        ("gpt-oss", "", '<|channel|>commentary to=functions.run<|message|>"a'),
        ("python", "", "<|tool_call_start|>[run(cmd='a)]"),
        ("mlx-lm minimax", "", "<minimax:tool_call> a "),
    ],
)
def test_no_damage_makes_reading_quadratic(name, start, repeated):
    def work(count):
        """Calls into the scanner, and the characters that each had before it or returned."""
        total = 0

        def tally(frame, event, result):
            nonlocal total
            if event == "return" and frame.f_code.co_filename == scanner.__file__:
                total += 1 + len(getattr(frame.f_locals.get("self"), "_buffer", ""))
                total += len(result) if isinstance(result, str) else 0

        text = start + repeated * (count // len(repeated))
        sys.setprofile(tally)
        try:
            reader(name).read([text[at : at + 4] for at in range(0, len(text), 4)])
        finally:
            sys.setprofile(None)
        return total

    assert work(4500) < 4 * work(1500)
