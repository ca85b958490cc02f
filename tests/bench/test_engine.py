"""Engine mode, on tiny models."""

import codecs
import csv

import mlx.core as mx
import pytest
from mlx_lm import load

from ds4.bench.cli import main
from ds4.bench.engine.run import run_sweep
from ds4.bench.engine.sweep import Sweep
from ds4.errors import Ds4Error
from ds4.model.forward.runner import Runner
from ds4.prompt_file import read_prompt
from ds4.settings import Settings
from tests.support.architectures import CACHE_KINDS

TEXT = "Première ligne: 你好.\nA second line, a little longer than the first.\n"


@pytest.fixture
def prompt(tmp_path):
    path = tmp_path / "prompt.txt"
    path.write_text(TEXT, encoding="utf-8")
    return path


@pytest.mark.parametrize(
    ("flags", "context", "expected"),
    [
        ({}, None, list(range(2048, 32769, 2048))),
        ({}, 8192, [2048, 4096, 6144, 8064]),
        ({"ctx_max": 100}, 8192, [100]),
        ({"ctx_start": 10, "ctx_max": 35, "step_incr": 10}, 20, [10, 20, 30, 35]),
        ({"ctx_start": 3, "ctx_max": 12, "step_mul": 1.5}, None, [3, 5, 8, 12]),
    ],
)
def test_frontiers(flags, context, expected):
    assert list(Sweep(**flags).within(context).frontiers()) == expected


@pytest.mark.parametrize("architecture", CACHE_KINDS.values())
def test_each_probe_equals_a_cold_greedy_run(tiny_model, prompt, architecture):
    model = tiny_model(architecture, script=None)
    sweep = Sweep(prompt_file=prompt, ctx_start=20, ctx_max=60, step_incr=20, gen_tokens=5)
    rows = list(run_sweep(Settings(model=str(model.path), kernels="off", prefill_chunk=8), sweep))
    reference = load(str(model.path))[0]
    assert [row.ctx_tokens for row in rows] == [20, 40, 60]
    for row in rows:
        tokens = model.encode(TEXT)[: row.ctx_tokens] + row.generated
        greedy = mx.argmax(reference(mx.array([tokens]))[0, -6:-1], axis=-1)
        assert row.generated == greedy.tolist()


def test_only_new_tokens_are_prefilled_and_end_tokens_are_ignored(tiny_model, monkeypatch):
    model = tiny_model()
    sweep = Sweep(ctx_start=30, ctx_max=50, gen_tokens=12)
    rows = run_sweep(Settings(model=str(model.path), kernels="off"), sweep)
    next(rows)
    spans, forward = [], Runner.forward
    monkeypatch.setattr(Runner, "forward", lambda r, s: spans.extend(s) or forward(r, s))
    last = next(rows)
    assert [len(span) for span in spans] == [20] + [1] * 12
    assert model.token("<|im_end|>") in last.generated[:-1]


def test_the_csv_has_the_known_columns(tiny_model, prompt, tmp_path):
    model, target = tiny_model(), tmp_path / "out.csv"
    flags = f"--kernels off --ctx-start 64 --ctx-max 128 --step-mul 2 -n 3 --csv {target}"
    chat = ["--chat-prompt-file", str(prompt), "--system", "Long enough to reach the end. " * 2]
    assert main(["-m", str(model.path), *chat, *flags.split()]) == 0
    header, *rows = csv.reader(target.read_text().splitlines())
    assert ",".join(header) == (
        "ctx_tokens,prefill_tokens,prefill_tps,gen_tokens,gen_tps,kvcache_bytes"
    )
    shape = ("num_hidden_layers", "num_key_value_heads", "head_dim")
    layers, heads, size = (model.config[key] for key in shape)
    per_token = 2 * 4 * layers * heads * size
    counts = [[int(row[i]) for i in (0, 1, 3, 5)] for row in rows]
    assert counts == [[64, 64, 3, 64 * per_token], [128, 64, 3, 128 * per_token]]


def test_a_short_file_says_by_how_much(tiny_model, prompt, capsys):
    model = tiny_model()
    flags = ["--kernels", "off", "--prompt-file", str(prompt), "--ctx-max", "100"]
    assert main(["-m", str(model.path), *flags]) == 1
    count, output = len(model.encode(TEXT)), capsys.readouterr()
    assert f"makes {count} tokens, {100 - count} short" in output.err
    assert output.out == ""


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    ("mark", "encoding"),
    [
        (b"", "utf-8"),
        (codecs.BOM_UTF8, "utf-8"),
        (codecs.BOM_UTF16_LE, "utf-16-le"),
        (codecs.BOM_UTF16_BE, "utf-16-be"),
        (codecs.BOM_UTF32_LE, "utf-32-le"),
        (b"", "utf-16-le"),
        (b"", "utf-16-be"),
    ],
)
def test_files_load_as_people_save_them(prompt, mark, encoding, newline):
    prompt.write_bytes(mark + TEXT.replace("\n", newline).encode(encoding))
    assert read_prompt(prompt) == TEXT


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        ("one\ncafé".encode("cp1252"), "line 2: byte 0xe9 is not valid UTF-8"),
        (b" \r\n", "is empty"),
        (b"one\nstray\0 zero.", "line 2 holds a NUL"),
    ],
)
def test_a_bad_file_is_named(prompt, data, cause):
    prompt.write_bytes(data)
    with pytest.raises(Ds4Error, match=cause):
        read_prompt(prompt)
