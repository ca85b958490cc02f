"""The chat in a real process on a terminal. Starting one is slow, so there is one long sitting."""

import json
import os
import sys
from types import SimpleNamespace

import pexpect
from prompt_toolkit.application import create_app_session
from prompt_toolkit.input import create_pipe_input
from prompt_toolkit.output import DummyOutput

from ds4.cli.chat import editor
from tests.support.script import Script

PROMPT = "ds4>"
ENTER, UP, LEFT = "\r", "\x1b[A", "\x1b[D"


def test_a_sitting(tiny_model, tmp_path):
    script = Script(answer=("Ahoy", "\x1b]0;owned\x07", "[red]"), endless=True)
    flags = ["-m", str(tiny_model(script=script).path), "--kernels", "off", "--trace", "trace"]
    (tmp_path / "notes.txt").write_text("From a file")
    # This terminal does not answer when it is asked where its cursor is.
    environment = os.environ | {"TERM": "xterm", "PROMPT_TOOLKIT_NO_CPR": "1", "NO_COLOR": ""}
    command = ["-m", "ds4.cli.main", *flags]
    with pexpect.spawn(
        sys.executable, command, cwd=tmp_path, env=environment, encoding="utf-8", timeout=300
    ) as terminal:

        def see(*texts):
            for text in texts:
                terminal.expect_exact(text)
                assert "\x1b]0" not in terminal.before

        def send_and_interrupt(keys):
            terminal.send(keys + ENTER)
            see("Reading", "tokens", "\x1b[2mHmmm,\x1b[0m", "\nAhoy\\x1b]0;owned\\x07[red]")
            terminal.sendintr()
            see("Interrupted", PROMPT)

        see("/help", PROMPT)
        terminal.send("dropped\x03")
        see("dropped", PROMPT)
        send_and_interrupt(f"helo{LEFT}l")
        send_and_interrupt(f"{UP}\x1b{ENTER}again")
        send_and_interrupt("\x1b[200~pasted\rlines\x1b[201~")
        terminal.send("/rea\t")
        see("d")
        terminal.send(" no\t")
        see("tes.txt")
        send_and_interrupt("")
        terminal.sendeof()
        terminal.expect(pexpect.EOF)
        assert terminal.wait() == 0

    turns = [json.loads(line) for line in (tmp_path / "trace").read_text().splitlines()]
    messages = [part.partition("<|im_end|>")[0] for part in turns[-1]["prompt"].split("user\n")]
    assert messages[1:] == ["hello", "hello\nagain", "pasted\nlines", "From a file"]
    # The last may still have been running when the engine shut down.
    assert {turn["choices"][0]["finish"] for turn in turns[:-1]} == {"cancelled"}


def test_a_pause_warms_the_prompt_and_enter_ends_a_thought(monkeypatch):
    paused, backend = [], SimpleNamespace()
    with create_pipe_input() as keyboard, create_app_session(keyboard, DummyOutput()):
        monkeypatch.setattr(editor, "create_output", lambda **_: DummyOutput())

        def on_pause(text):
            paused.append(text)
            keyboard.send_text(f" more{ENTER}" if text else "")

        lines = editor.typed_lines(backend, on_pause)
        keyboard.send_text("some text")
        assert next(lines) == "some text more"
        assert paused == ["some text", ""]

        for typed, expected in (("", False), ("\n", True), ("typed ahead\n", False)):
            keyboard.send_text(typed)
            assert editor.pressed_enter() is expected
        assert next(lines) == "typed ahead"
