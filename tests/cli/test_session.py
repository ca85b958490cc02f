"""The chat's history and commands, with lines from a list in place of the keyboard."""

import json
import shutil
import signal
import sys
from contextlib import closing
from dataclasses import replace

import pytest

from ds4.chat.conversation import Message
from ds4.cli.chat.backend import LocalBackend
from ds4.cli.chat.screen import Screen
from ds4.cli.chat.session import COMMANDS, Session
from ds4.service.requests import Generation
from ds4.service.startup import start
from ds4.settings import Settings
from tests.support.flags import configured
from tests.support.folders import edit_config
from tests.support.pictures import data_url, noise, saved
from tests.support.script import Script
from tests.support.templates import NO_TEMPLATE

SCRIPT = Script()
ANSWERED = f"<|im_start|>assistant\n{SCRIPT.answer_text}<|im_end|>\n"


def user(text):
    return f"<|im_start|>user\n{text}<|im_end|>\n"


@pytest.fixture
def chat(tiny_model, tmp_path, monkeypatch, capsys):
    """Returns the trace's records and what was printed. The user types once the engine idles."""

    def run(*lines, model=None, screen=Screen, system=(), flags=(), **settings):
        monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
        trace = tmp_path / "trace"
        trace.unlink(missing_ok=True)
        folder = str((model or tiny_model()).path)
        service = start(Settings(model=folder, kernels="off", trace=trace, **settings))

        def typed():
            for line in lines:
                yield line
                backend._service.wait_until_idle()

        given = configured("-m", folder, "--kernels", "off", "--trace", trace, *flags)
        with closing(LocalBackend(service, given)) as backend:
            Session(backend, screen(), system, Generation()).run(typed())
        return list(map(json.loads, trace.read_text().splitlines())), capsys.readouterr()

    return run


def test_the_next_turn_finds_the_last_one_rebuilt(chat, tiny_model):
    model = tiny_model("qwen3_5")
    history = len(model.encode(user("one") + ANSWERED))

    def cached(rebuild):
        (_, second), _ = chat("one", "two", model=model, rebuild=rebuild)
        assert second["prompt"].startswith(user("one") + ANSWERED + user("two"))
        return second["choices"][0]["usage"]["cached_tokens"]

    assert cached("lazy") < history <= cached("background")


def test_the_thinking_switch(chat):
    turns, _ = chat("a", "/nothink", "b", "/think ", "c", think=True)
    assert [bool(turn["choices"][0]["output"]["reasoning"]) for turn in turns] == [1, 0, 1]
    turns, _ = chat("a", "/think", "b", think=False)
    assert [bool(turn["choices"][0]["output"]["reasoning"]) for turn in turns] == [0, 1]


def test_think_with_a_model_that_cannot(chat, tiny_model):
    model = tiny_model("llama", template=replace(NO_TEMPLATE, markers=()), script=None)
    assert "is not a thinking model" in chat("/think", model=model)[1].err


def test_clear_keeps_the_system_message_and_quit_ends(chat):
    turns, _ = chat("a", "/clear", "", "b", "/quit", "c", system=(Message("system", "Rules"),))
    assert len(turns) == 2
    assert turns[1]["prompt"].startswith("<|im_start|>system\nRules<|im_end|>\n" + user("b"))


def test_read_takes_a_name_as_it_is_typed_or_dropped(chat, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    path = tmp_path / "Bob's notes.txt"
    path.write_bytes("/quit\r\né".encode("utf-16"))
    names = [path, f'"{path}"', r"~/Bob\'s\ notes.txt "]
    turns, _ = chat(*(f"/read {name}" for name in names))
    assert turns[-1]["prompt"].count(user("/quit\né")) == 3


def test_mistakes_get_a_line_and_send_nothing(chat, tmp_path):
    mistakes = {
        "/read": "/read needs the name of a file",
        "/read [/red]\x1b": "cannot read [/red]\\x1b",
        f"/read {tmp_path}": "is not a regular file",
        "/halp": "There is no /halp",
        "/think about it": "/think goes on a line of its own",
    }
    turns, printed = chat(*mistakes, "/help", "/usr/bin is what?", " /help")
    for line in (*mistakes.values(), *COMMANDS.values()):
        assert line in printed.err
    assert turns[-1]["prompt"].startswith(user("/usr/bin is what?") + ANSWERED + user(" /help"))


def test_a_full_context_loses_nothing(chat):
    turns, printed = chat("one", "x" * 100, "two", context=100)
    assert "The context is full" in printed.err
    assert turns[-1]["prompt"].startswith(user("one") + ANSWERED + user("two"))


@pytest.mark.parametrize(
    ("moment", "history"),
    [
        ("begin_prefill", ""),
        ("reasoning", user("one")),
        ("answer", user("one") + "<|im_start|>assistant\nAhoy<|im_end|>\n"),
    ],
)
def test_ctrl_c_keeps_what_was_seen(chat, moment, history):
    def screen():
        real = Screen()

        def press_once(*arguments):
            delattr(real, moment)
            getattr(real, moment)(*arguments)
            signal.raise_signal(signal.SIGINT)
            signal.raise_signal(signal.SIGINT)

        setattr(real, moment, press_once)
        return real

    turns, printed = chat("one", "two", screen=screen)
    assert turns[-1]["prompt"].startswith(history + user("two"))
    assert "Interrupted" in printed.err
    assert printed.out.endswith(f"{SCRIPT.answer_text}\n")


def test_system_retry_save_and_exit(chat, tmp_path):
    notes, saved = tmp_path / "my chat.md", tmp_path / "chat.json"
    saving = (f"/save '{notes}'", f"/save {saved}", "/system off", f"/save {saved}")
    lines = ("/retry", "one", "/system Be brief", "/retry", *saving, "two", "/exit", "never")
    (first, again, last), printed = chat(*lines)
    assert again["prompt"] == f"<|im_start|>system\nBe brief<|im_end|>\n{first['prompt']}"
    assert last["prompt"].startswith(user("one") + ANSWERED + user("two"))
    assert json.loads(saved.read_text()) == {
        "version": 1,
        "model": "tiny-qwen3",
        "messages": [
            {"role": "system", "content": "Be brief"},
            {"role": "user", "content": "one"},
            {"role": "assistant", "content": SCRIPT.answer_text},
        ],
    }
    assert notes.read_text().endswith(f"## User\n\none\n\n## Assistant\n\n{SCRIPT.answer_text}\n")
    assert "no message to answer again" in printed.err
    assert "exists already" in printed.err


def test_the_conversation_goes_on_with_another_model(chat, tiny_model, model_copy):
    other = tiny_model(script=Script(answer=("Ahoy",))).path
    shutil.copytree(other, model_copy.parent / "pirate")
    edit_config(model_copy, hidden_size=8)
    lines = ("one", "/model", "/model pirat", "/model my-model", "/model PIRATE", "two")
    records, printed = chat(*lines, flags=("--model-dir", model_copy.parent))
    assert records[-1]["prompt"].startswith(user("one") + ANSWERED + user("two"))
    assert printed.out == f"{SCRIPT.answer_text}\nAhoy\n"
    for said in ("* tiny-qwen3\n", "  pirate\n", "Did you mean pirate?", "weights do not fit"):
        assert said in printed.err


def test_an_image_goes_with_the_next_message_and_stays(chat, vision_model, tmp_path):
    (tmp_path / "a b.png").write_bytes(data := saved(noise(1)))
    (tmp_path / "notes.png").write_text("Not a picture")
    show, save = f"/image '{tmp_path}/a b.png'", f"/save {tmp_path}/chat.json"
    lines = (f"/image {tmp_path}/notes.png", show, "one", "two", save, show, "/clear", "three")
    turns, printed = chat(*lines, model=vision_model("qwen3_5"))
    assert "notes.png: the data is not a PNG" in printed.err
    assert [turn["prompt"].count("<|image_pad|>") for turn in turns] == [1, 1, 0]
    first = json.loads((tmp_path / "chat.json").read_text())["messages"][0]
    assert first["content"][0]["image_url"]["url"] == data_url(data)
    assert "cannot see images" in chat(show, "one")[1].err


def test_warming_includes_an_image_that_waits_for_its_message(vision_model, tmp_path):
    (picture := tmp_path / "a.png").write_bytes(saved(noise(1)))
    service = start(Settings(model=str(vision_model("qwen3_5").path), kernels="off"))

    def typed():
        yield f"/image {picture}"
        session.warm("What is this?")
        service.wait_until_idle()
        warmed = service.status()
        yield "What is this?"
        assert warmed.encoded_images == 1
        assert service.status().forwarded_tokens - warmed.forwarded_tokens < 20

    with closing(LocalBackend(service, configured())) as backend:
        session = Session(backend, Screen(), (), Generation(max_tokens=1))
        session.run(typed())


def test_an_image_outlasts_a_message_that_was_refused(chat, vision_model, tmp_path):
    (picture := tmp_path / "a.png").write_bytes(saved(noise(1)))
    lines = (f"/image {picture}", "long " * 60, "short", "more")
    turns, printed = chat(*lines, model=vision_model("qwen3_5"), context=200)
    assert "The context is full" in printed.err
    assert [turn["prompt"].count("<|image_pad|>") for turn in turns] == [1, 1]
