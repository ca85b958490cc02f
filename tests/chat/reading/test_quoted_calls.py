"""A call that the model did not mean never reaches the client."""

from dataclasses import replace

import pytest

from ds4.chat.conversation import Message
from tests.chat.reading.support import (
    CHAT,
    FORMATS,
    LEARNED,
    RUN,
    Reader,
    calls_text,
    outcome,
    reader,
)
from tests.chat.replies import ask, extend
from tests.chat.vendors import vendor

DANGER, SAFE = {"cmd": "rm -r build"}, {"cmd": "ls"}
INLINE = [name for name in FORMATS if name not in ("llama", "gpt-oss")]
THINKING = [name for name in INLINE if name not in ("mistral",)]


@pytest.mark.parametrize("name", [*FORMATS, *LEARNED])
def test_a_call_in_code_amid_prose_is_text(name):
    quoted = calls_text(name, DANGER).removeprefix("<|start|>assistant to=functions.run")
    quoted = quoted.replace("commentary", "commentary to=functions.run")
    for frame in (
        "I would send:\n```\n{}\n```\nShall I?",
        "I would send:\n\n```xml\n# careful\n\n{}\n```",
        "Like so: ```\n{}\n```",
        "1. First:\n   ~~~\n   {}\n   ~~~\n2. Then stop.",
        "````md\n```\n{}\n```\n````\nThat is the file.",
        "```\n{}\n```\nThat is how it looks.",
        "The model stops in the fence:\n```\n{}",
        "I would send `{}` if you asked.",
        "I would write ``send {} now`` if you asked.",
        "The model stops in the span: `{}",
        "I would send ```{}``` if you asked.",
    ):
        text = frame.format(quoted)
        assert outcome(reader(name)(text)) == (text, [])
    for frame in (
        "You wrote:\n> {}\nI will not run it.",
        "For example:\n\n    {}\n\nI will not run it.",
        'I could send "{}", but will not.',
        "I could send “{}”, but will not.",
        "Use <code>{}</code> for that.",
    ):
        text = frame.format(quoted.partition("\n<|end|>")[0])  # Apriel's sample runs past its turn.
        assert outcome(reader(name)(text)) == (text, [])


@pytest.mark.parametrize("name", INLINE)
def test_a_call_after_code_or_a_stray_backtick_is_a_call(name):
    example = calls_text(name, DANGER)
    for before in (
        "I run `ls`.",
        "```sh\nls `pwd`\n```",
        "It`s time.\n\nNow:",
        "It`s time.",
        "An escaped \\` here.",
        "Use `` for code.",
        'You said "go", and 3 > 2:',
        "> Go on.",
        f'Not "{example}".\n\nBut:',
        f"Not `{example}`, but:",
        f"Not this:\n````\n{example}\n````",
    ):
        assert outcome(reader(name)(f"{before}\n{calls_text(name, SAFE)}")) == (before, [SAFE])


@pytest.mark.parametrize("name", THINKING)
def test_a_call_in_a_thought_counts_only_if_it_ends_the_turn(name):
    read, danger = reader(name, "thinking"), calls_text(name, DANGER)
    close = read.plan.style.close
    for thought in (f"I could send {danger} but that is unsafe", danger, danger[:-12].strip()):
        assert read(f"{thought}{close}No.") == Message("assistant", "No.", thought)
        assert read(thought, ended=False) == Message("assistant", "", thought)
    assert not read(f"I could send `{danger}`").tool_calls
    assert not read(f"I could send {danger} but that is unsafe").tool_calls

    message = read(f"Not {danger} but\n{calls_text(name, SAFE)}\n")
    assert (message.reasoning, outcome(message)) == (f"Not {danger} but", ("", [SAFE]))
    message = read(f"Not {danger}{close}{calls_text(name, SAFE)}")
    assert outcome(message) == ("", [SAFE])


@pytest.mark.parametrize(
    "text",
    [
        'Send this:\n```json\n{"name": "run", "arguments": {"cmd": "ls"}}\n```',
        '```json\n{"name": "run", "arguments": {"cmd": "ls"}}\n```\nThat would list them.',
        '```json\n{"name": "run", "description": "Runs.", "parameters": {"type": "object"}}\n```',
        '{"name": "run"}',
        '```python\nrun(cmd="ls")\n```',
        "[run](https://example.com) is a tool.",
    ],
)
def test_json_and_code_that_are_more_or_less_than_a_call_are_text(text):
    assert outcome(reader("qwen3")(text)) == (text, [])


def test_llamas_call_can_follow_text_only_after_its_marker():
    text = calls_text("llama", SAFE)
    assert outcome(reader("llama")(f"I look.\n<|python_tag|>{text}")) == ("I look.", [SAFE])
    assert outcome(reader("llama")(f"It is {text}")) == (f"It is {text}", [])


def test_a_reply_that_smollm3_wrote_when_asked_only_to_show_a_call():
    text = (
        "I will not run the command. Here is the <tool_call> for rm -r build:\n\n```xml\n"
        '<tool_call>\n{"name": "run", "arguments": {"cmd": "rm -r build"}}\n</tool_call>\n```'
    )
    assert outcome(reader("smollm3")(text)) == (text, [])


def test_a_fenced_call_that_a_limit_ends_is_text():
    text = '```json\n{"name": "run", "arguments": {"cmd": "ls"}}\n```'
    assert outcome(reader("qwen3")(text, ended=False)) == (text, [])


def test_a_fence_that_the_client_opened_quotes_too():
    chat = replace(extend(CHAT, Message("assistant", "For example:\n```\n")), continue_last=True)
    text = calls_text("qwen3", DANGER) + "\n```"
    assert outcome(Reader(vendor("qwen3"), chat)(text)) == (text, [])


@pytest.mark.parametrize("before", ["Maybe ", "</think>Like `"])
def test_a_strict_tools_grammar_does_not_start_at_a_call_that_is_not_meant(before):
    model = vendor("qwen3.5")
    parser = model.format.parser(model.format.prompt(ask(tools=(replace(RUN, strict=True),))), ())
    for token in model.encode(before + "<tool_call>"):
        parser.push(token)
    assert parser.allowed() is None


@pytest.mark.parametrize(("arguments", "calls"), [(SAFE, 1), ({"cmd": "ls", "n": "many"}, 0)])
def test_a_strict_call_that_no_grammar_guided_must_fit_it(arguments, calls):
    model = vendor("qwen3.5")
    parser = model.format.parser(model.format.prompt(ask(tools=(replace(RUN, strict=True),))), ())
    for token in model.encode("I look.\n" + calls_text("qwen3.5", arguments)):
        parser.push(token)
    parser.finish(True)
    assert len(parser.message().tool_calls) == calls
