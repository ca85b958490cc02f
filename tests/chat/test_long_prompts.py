"""Prompts that are too long: refused quickly, abandoned, or shortened on request."""

import threading
import tracemalloc
from dataclasses import replace
from itertools import pairwise

import pytest

from ds4.cancellation import AbandonedError, cancellable
from ds4.chat.conversation import Chat, Infill, Message, Tool
from ds4.chat.format import ChatFormat
from ds4.errors import RequestError
from tests.chat.replies import TOOLS, ask, call, extend, results
from tests.chat.vendors import Vendor, custom
from tests.support.templates import PROMPT_OPENS

MARKERS = "<|im_start|> <|fim_prefix|> <|fim_suffix|> <|fim_middle|> <think> </think>"
PATHS = {
    "chat": lambda format, text: format.prompt(ask(text)),
    "truncated chat": lambda format, text: format.prompt(ask(text, truncate=True)),
    "tool": lambda format, text: format.prompt(ask(tools=(Tool("run", text),))),
    "count": lambda format, text: format.count(ask(text)),
    "raw": lambda format, text: format.raw_prompt(text),
    "tokenize": lambda format, text: format.tokenize(text),
    "tokenize as text": lambda format, text: format.tokenize(text, parse_special=False),
    "infill": lambda format, text: format.infill_prompt(Infill("", text)),
}


@pytest.fixture(scope="module")
def model():
    # Trained vocabularies have such a token, so that spaces alone prove no overflow.
    spaces = {"added_tokens_decoder": {"9000": {"content": " " * 128}}}
    return custom(PROMPT_OPENS.text, Vendor(None, "<|im_end|>", MARKERS), tokenizer_config=spaces)


def format_of(model, context):
    return ChatFormat(model.tokenizer, vocabulary=model.vocabulary, think=True, context=context)


@pytest.fixture(scope="module")
def roomy(model):
    return format_of(model, 1 << 20)


@pytest.fixture
def lengths(model, roomy, monkeypatch):
    """The length of each text that the tokenizer is given."""
    seen, encode = [], model.tokenizer.encode
    monkeypatch.setattr(model.tokenizer, "encode", lambda t: seen.append(len(t)) or encode(t))
    return seen


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize(
    ("unit", "size"), [(" " * 127 + "x", 16_000_000), (" ", 11_000_000), (" ", 2_000_000)]
)
def test_megabytes_of_spaces_are_refused_in_little_work_and_memory(
    roomy, lengths, path, unit, size
):
    text = unit * (size // len(unit))
    tracemalloc.start()
    try:
        with pytest.raises(RequestError, match="prompt is too long"):
            PATHS[path](roomy, text)
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert sum(lengths) < 140_000
    assert peak_bytes < 64_000_000


def test_tokenizing_stops_at_twice_the_context(model, lengths):
    with pytest.raises(RequestError, match=r"too long: \d{7} tokens > 999 maximum"):
        format_of(model, 1000).prompt(ask("".join(f"{n}th " for n in range(200_000))))
    assert sum(lengths) < 10_000


@pytest.mark.parametrize("path", PATHS)
def test_tokenizing_ends_within_a_piece_of_the_client_leaving(model, roomy, monkeypatch, path):
    left, lengths, encode = threading.Event(), [], model.tokenizer.encode
    monkeypatch.setattr(
        model.tokenizer, "encode", lambda t: left.set() or lengths.append(len(t)) or encode(t)
    )
    with cancellable(left), pytest.raises(AbandonedError):
        PATHS[path](roomy, " ".join(f"{path} {number}" for number in range(50_000)))
    assert 0 < sum(lengths) < 3000


def test_rendering_ends_when_the_client_leaves():
    template = (
        "{% for m in messages %}{{ m.content }}{% if tick %}{{ tick() }}{% endif %}{% endfor %}"
    )
    left, ticks = threading.Event(), []
    options = {"tick": lambda: ticks.append(left.set())}
    with cancellable(left), pytest.raises(AbandonedError):
        custom(template).format.prompt(Chat(ask().messages * 5000, template_options=options))
    assert 0 < len(ticks) < 50


def grown(turns):
    """Each prompt of a conversation whose turns are 25 to 150 tokens long."""
    chat = Chat((Message("system", "Rules"),), truncate=True)
    for turn in range(turns):
        chat = extend(chat, Message("user", f"Q{turn}: " + "q" * (turn * 37 % 100)))
        yield chat
        chat = extend(chat, Message("assistant", f"A{turn}"))


def test_old_turns_go_in_large_steps_and_only_when_they_must(model):
    format = format_of(model, 2000)
    chats = list(grown(70))
    prompts = [format.prompt(chat) for chat in chats]
    for chat, prompt in zip(chats, prompts, strict=True):
        kept = prompt.chat.messages
        assert kept == chat.messages[:1] + chat.messages[1 - len(kept) :]
        assert kept[1].role == "user"
        assert len(prompt.tokens) == format.count(chat) < 2000
        if format.count(replace(chat, truncate=False)) < 2000:
            assert kept == chat.messages
        else:
            assert 500 < len(prompt.tokens) <= 1750
    drops = sum(
        not b.text.startswith(a.text.removesuffix("<think>\n")) for a, b in pairwise(prompts)
    )
    assert 3 <= drops <= 7


def test_a_long_tool_loop_keeps_its_task_and_whole_steps(model):
    chat = ask("The task", tools=TOOLS, truncate=True)
    for step in range(60):
        turn = Message("assistant", tool_calls=(call(id=f"call{step}", city=f"City{step}"),))
        chat = extend(chat, turn, *results(turn, "r" * 80))
    prompt = format_of(model, 3000).prompt(chat)
    task, *steps = prompt.chat.messages
    assert len(prompt.tokens) < 3000
    assert task.content == "The task"
    assert steps[0].tool_calls
    assert tuple(steps) == chat.messages[-len(steps) :]


def test_a_last_message_that_cannot_fit_is_not_cut(model):
    chat = extend(ask(truncate=True), Message("assistant", "Hi"), Message("user", "x" * 300))
    assert "x" * 300 in format_of(model, 200).prompt(chat).text
