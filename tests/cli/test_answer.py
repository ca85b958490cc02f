"""`ds4` with a prompt."""

import codecs
import io
import json
import subprocess
import sys

import pytest

from ds4.cli.main import main
from tests.support.pictures import noise
from tests.support.script import Script

SCRIPT = Script()


@pytest.fixture
def ds4(tiny_model, tmp_path, monkeypatch, capsys):
    """Runs the command in this process. `ds4.prompt()` is what the model was last given."""
    trace = tmp_path / "trace"

    def run(*flags, piped=b"", model=None):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(piped)))
        folder = (model or tiny_model()).path
        main(["-m", str(folder), "--kernels", "off", "--trace", str(trace), *map(str, flags)])
        return capsys.readouterr()

    def prompt():
        return json.loads(trace.read_text().splitlines()[-1])["prompt"]

    run.prompt = prompt
    return run


def test_stdout_holds_the_answer_alone(ds4):
    printed = ds4("-p", "Hello", "--system", "Be brief")
    assert printed.out == f"{SCRIPT.answer_text}\n"
    assert printed.err == f"{SCRIPT.thought_text}\n\n"
    assert "system\nBe brief<|im_end|>\n<|im_start|>user\nHello<|im_end|>" in ds4.prompt()
    assert ds4("-p", "Hello", "--nothink") == (printed.out, "")


def test_files_and_pipes_are_decoded_alike(ds4, tmp_path):
    data = codecs.BOM_UTF16_LE + "Première\r\n你好".encode("utf-16-le")
    (tmp_path / "prompt").write_bytes(data)
    ds4("--prompt-file", tmp_path / "prompt")
    assert "user\nPremière\n你好<|im_end|>" in ds4.prompt()
    ds4(piped=data)
    assert "user\nPremière\n你好<|im_end|>" in ds4.prompt()
    ds4("-p", "Translate", piped=data)
    assert "user\nPremière\n你好\n\nTranslate<|im_end|>" in ds4.prompt()


def test_model_text_is_neither_markup_nor_escape_sequences(ds4, tiny_model):
    thought = ("[/dim]", ":smile:", "\x1b", "[2J\tx")
    answer = ("[bold]", "\x1b]0;title\x07", "\x9b31m\x08", "\r\n\tindented")
    printed = ds4("-p", "Hello", model=tiny_model(script=Script(thought=thought, answer=answer)))
    assert printed.err == "[/dim]:smile:\\x1b[2J\tx\n\n"
    assert printed.out == "[bold]\\x1b]0;title\\x07\\x9b31m\\x08\n\tindented\n"


def test_sampling_flags(ds4, tiny_model):
    def sample(*flags):
        return ds4("-p", "Hi", "--nothink", "-n", 8, *flags, model=tiny_model(script=None)).out

    greedy, seeded = sample("--temp", 0), sample("--temp", 5, "--seed", 1)
    assert greedy != seeded == sample("--temp", 5, "--seed", 1)
    assert sample("--temp", 5, "--top-p", 0) == greedy
    assert sample("--temp", 5, "--min-p", 1) == greedy


def test_a_cut_reply_says_which_limit_it_met(ds4, tiny_model):
    model = tiny_model(script=Script(endless=True))
    printed = ds4("-p", "Hi", "--nothink", "-n", 2, model=model)
    assert printed == ("Ahoy matey,\n", "The reply was cut short by --tokens 2.\n")
    assert "context of 40 tokens is full" in ds4("-p", "Hi", "-c", 40, model=model).err


def test_dump_tokens_shows_the_prompt_that_would_run(ds4, tiny_model):
    flags = ("-p", "é\x1b", "--system", "Be brief", "--nothink")
    rows = [line.split("\t") for line in ds4(*flags, "--dump-tokens").out.splitlines()]
    ds4(*flags)
    assert [int(id) for id, _ in rows] == tiny_model().encode(ds4.prompt())
    assert {"'<|im_start|>'", "'\\n'", "b'\\xc3'", "'\\x1b'"} <= {text for _, text in rows}


@pytest.mark.parametrize(
    ("flags", "piped", "cause"),
    [
        ([], b" \n", "the prompt is empty"),
        (["-p", ""], b"", "the prompt is empty"),
        ([], b"one\ncaf\xe9!", "standard input, line 2: byte 0xe9"),
        (["--prompt-file", "absent.txt"], b"", "cannot read absent.txt"),
        (["-p", "x", "--prompt-file", "y"], b"", "not allowed with"),
        (["-p", "x" * 50, "-c", 40], b"", "prompt is too long"),
        (["--temp", "nan"], b"", "--temp: needs a number from 0 to 100"),
        (["--top-p", "0,9"], b"", "--top-p: needs a number from 0 to 1"),
        (["doctor"], b"", "flags go after the command"),
    ],
)
def test_a_mistake_is_named(ds4, capsys, flags, piped, cause):
    with pytest.raises(SystemExit) as caught:
        ds4(*flags, piped=piped)
    printed = capsys.readouterr()
    assert cause in f"{caught.value.code}{printed.err}"
    assert not printed.out


def test_a_closed_pipe_ends_it_quietly(tiny_model, monkeypatch):
    # A user's shell lacks this, which importing mlx-lm has set here.
    monkeypatch.delenv("TRANSFORMERS_NO_ADVISORY_WARNINGS", raising=False)
    folder = tiny_model(script=Script(endless=True)).path
    command = [sys.executable, "-m", "ds4.cli.main", "-m", folder, "--kernels", "off", "--nothink"]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(command, **pipes) as process:
        process.stdin.write(b"Hello")
        process.stdin.close()
        assert process.stdout.read(4) == b"Ahoy"
        process.stdout.close()
        assert process.stderr.read() == b""
        assert process.wait() == 141


def test_images_come_before_the_prompt(ds4, vision_model, tmp_path, capsys):
    noise(1).save(path := tmp_path / "a.jpg")
    ds4("-p", "Compare", "--image", path, "--image", path, model=vision_model("qwen3_5"))
    assert "user\n" + "<|vision_start|><|image_pad|><|vision_end|>" * 2 + "Compare" in ds4.prompt()
    with pytest.raises(SystemExit) as stopped:
        ds4("-p", "Look", "--image", path)
    assert "a.jpg: this model cannot see images" in f"{stopped.value}{capsys.readouterr().err}"
