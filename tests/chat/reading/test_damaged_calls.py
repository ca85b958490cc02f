"""A call that the model meant arrives with the values that it meant, or visibly as text."""

import json
import os
import random
import re

import pytest

from tests.chat.reading.support import FORMATS, LEARNED, STREAMING, calls_text, outcome, reader

FIRST = {
    "cmd": "echo one, two",
    "n": 37,
    "paths": ["alpha", "beta"],
    "env": {"home": "here"},
    "stdin": "yes",
}
SCALE = int(os.environ.get("DS4_FUZZ", "1"))
SECOND = {"cmd": "pwd"}
CONTENT = re.compile(
    r"(echo one, two|37|alpha|beta|yes|pwd|\b(?:run|n|home|here)\b|cmd|paths|env|stdin)"
)
PIECE = re.compile(r"<[^<>=\s]*[>=]?|\[[A-Z_/]+\]|\w+|.", re.DOTALL)
SIMILAR = {'"': "'", "}": "]", "]": "}", ")": "]", ",": ";", ":": "=", "=": ":"}


def slips(text):
    """Each way to drop, double or misspell one piece of the markup: the change, and the text."""
    pieces = [
        (piece, index % 2 == 0)
        for index, part in enumerate(CONTENT.split(text))
        for piece in ([part] if index % 2 else PIECE.findall(part))
    ]
    for at, (piece, is_markup) in enumerate(pieces):
        before, after = ("".join(p for p, _ in side) for side in (pieces[:at], pieces[at + 1 :]))
        for other in spellings(piece) if is_markup else ():
            yield f"{before[-20:]!r} {piece!r} -> {other!r}", before + other + after


def spellings(piece):
    middle = len(piece) // 2
    misspelt = [piece[:middle] + piece[middle + 1 :], piece[:-1], piece[1:]] if middle > 1 else []
    return dict.fromkeys(["", piece * 2, *misspelt, SIMILAR.get(piece, "")])


def well_formed_variants(name, meant):
    """A doubled character next to an unquoted string makes a good call with another string."""
    for index, arguments in enumerate(meant):
        for key, value in arguments.items():
            for other in (f"\n{value}", f"{value}\n", f">{value}") if type(value) is str else ():
                changed = [*meant[:index], {**arguments, key: other}, *meant[index + 1 :]]
                yield calls_text(name, *changed)


@pytest.mark.parametrize("name", [*FORMATS, *LEARNED])
def test_every_single_slip_keeps_the_values_or_shows_the_call(name):
    read = reader(name)
    meant = [FIRST] if read.plan.single_call else [FIRST, SECOND]
    text, exempt = calls_text(name, *meant), set(well_formed_variants(name, meant))
    assert outcome(read(text)) == ("", meant)
    faults, mended, count = [], 0, 0
    # A learned format shares its reader with a known one, so a sample is enough by default.
    stride = 5 if name in LEARNED and SCALE == 1 else 1
    for change, damaged in list(slips(text))[::stride]:
        content, arrived = outcome(read(damaged) if count % 8 == 0 else read.read([damaged]))
        intact = arrived == [each for each in meant if each in arrived]
        shown = all(each in arrived or each["cmd"] in content for each in meant)
        if not (intact and shown) and damaged not in exempt:
            faults.append(f"{change} gave {arrived} and {content[:60]!r}")
        mended, count = mended + (arrived == meant), count + 1
    assert not faults, "\n".join(faults)
    assert mended > 0.75 * count or name not in STREAMING


@pytest.mark.parametrize("name", FORMATS)
def test_no_slip_makes_a_quoted_call_real(name):
    for change, damaged in slips(calls_text(name, SECOND)):
        message = reader(name).read([f"Do not send:\n````\n{damaged}\n````\nIt is unsafe."])
        assert not message.tool_calls, change


@pytest.mark.parametrize("name", [*FORMATS, *LEARNED])
def test_many_slips_at_once_leave_valid_json_however_the_reply_is_split(name):
    dice, original = random.Random(name), PIECE.findall(calls_text(name, FIRST))
    extra = ["`", "```", "\n", "\\", "'", '"', "</think>", "<think>", "<|im_start|>", "(", "1e999"]
    for _ in range(8 * SCALE):
        pieces = list(original)
        for _ in range(dice.randint(1, 5)):
            at = dice.randrange(len(pieces) + 1)
            pieces[at : at + dice.randint(0, 3)] = dice.choices(
                original + extra, k=dice.randint(0, 3)
            )
        text, ended = "".join(pieces), dice.random() < 0.7
        text = text[: dice.randrange(len(text) + 1)] if dice.random() < 0.3 else text
        thinks = reader(name).plan.style and dice.random() < 0.2
        message = reader(name, "thinking" if thinks else "fresh")(text, ended=ended)
        for each in message.tool_calls if ended else message.tool_calls[:-1]:
            assert isinstance(json.loads(each.arguments), dict), text


QWEN = "<tool_call>\n<function=run>\n{}\n</tool_call>"
HERMES = '<tool_call>\n{{"name": "run", "arguments": {}}}\n</tool_call>'
GEMMA = "<|tool_call>call:run{}<tool_call|>"
HARMONY = "<|channel|>commentary to=functions.run <|constrain|>json<|message|>{}"
PYTHON = "<|tool_call_start|>[run({})]<|tool_call_end|>"
DSML = (
    '<｜DSML｜invoke name="run">\n'
    '<｜DSML｜parameter name="cmd" string="true">ls</｜DSML｜parameter>\n</｜DSML｜invoke>'
)
LS, LS_3 = {"cmd": "ls"}, {"cmd": "ls", "n": 3}


@pytest.mark.parametrize(
    ("name", "text", "meant"),
    [
        ("qwen3.5", QWEN.format("<parameter=cmd>\nls\n</function>"), LS),
        ("qwen3.5", "<tool_call>\n<function=run>\n<parameter=cmd>\nls\n</function>", LS),
        ("qwen3.5", QWEN.format("<parameter=cmd>\nls"), LS),
        ("qwen3.5", QWEN.format("<parameter=cmd\nls\n</parameter>\n</function>"), LS),
        ("qwen3.5", QWEN.format('<parameter name="cmd">\nls\n</parameter>\n</function>'), LS),
        ("qwen3.5", QWEN.format("<param=cmd>\nls\n</param>\n</function>"), LS),
        ("qwen3.5", QWEN.format("<parameter=cmd>\nls\n<parameter=n>\n3\n</function>"), LS_3),
        ("qwen3.5", QWEN.format("<parameter=cmd>ls<parameter=n>3</parameter></function>"), LS_3),
        ("qwen3.5", QWEN.format('{"cmd": "ls"}\n</function>'), LS),
        ("qwen3.5", HERMES.format('{"cmd": "ls"}'), LS),
        ("qwen3", QWEN.format("<parameter=cmd>\nls\n</parameter>\n</function>"), LS),
        ("qwen3.5", QWEN.format('<parameter=paths>\n["a\nb"]\n</parameter>'), {"paths": ["a\nb"]}),
        ("qwen3.5", QWEN.format('<parameter=paths>\n["\\d",]\n</parameter>'), {"paths": ["\\d"]}),
        ("v4", f"<｜DSML｜toolcalls>\n{DSML}\n</｜DSML｜toolcalls>", LS),
        ("v4", f"<｜DSML｜function_calls>\n{DSML}\n</｜DSML｜function_calls>", LS),
        ("v4", f"<｜DSML｜tool_c>\n{DSML}\n</｜DSML｜tool_calls>", LS),
        ("v4", DSML, LS),
        ("gemma4", GEMMA.format('{cmd:"echo a, b",n:3}'), {"cmd": "echo a, b", "n": 3}),
        ("gemma4", GEMMA.format("{cmd:echo a, b,n:3}"), {"cmd": "echo a, b", "n": 3}),
        ("gemma4", GEMMA.format("{cmd:'ls', n: 3}"), LS_3),
        ("gemma4", GEMMA.format('{cmd:<|"|>ls",n:3}'), LS_3),
        ("gpt-oss", HARMONY.format('{"cmd":"ls"],"n":3}'), LS_3),
        ("gpt-oss", HARMONY.format('{"cmd":"ls"},"n":3}'), LS_3),
        ("gpt-oss", HARMONY.format('{"cmd":"ls", 3}'), LS_3),
        ("qwen3", HERMES.format(r'{"cmd": "echo \usepackage"}'), {"cmd": r"echo \usepackage"}),
        ("qwen3", HERMES.format(r'{"cmd": "\d \begin\n"}'), {"cmd": "\\d \\begin\n"}),
        ("qwen3", HERMES.format(r'{"cmd": "C:\dir\", "n": 3}'), {"cmd": "C:\\dir\\", "n": 3}),
        (
            "qwen3",
            HERMES.format('{"cmd": "say "a", "b"", "n": 3}'),
            {"cmd": 'say "a", "b"', "n": 3},
        ),
        ("qwen3", HERMES.format('{"cmd": "print("a")"}'), {"cmd": 'print("a")'}),
        ("qwen3", HERMES.format('{"cmd": "echo ${a}}'), {"cmd": "echo ${a}"}),
        ("qwen3", HERMES.format("{'cmd': 'ls', 'n': None,}"), {"cmd": "ls", "n": None}),
        ("qwen3", HERMES.format('{"cmd": "ls", // lists\n"n": 3}'), LS_3),
        ("qwen3", HERMES.format('{"cmd": "ls", "n": NaN}'), {"cmd": "ls", "n": "NaN"}),
        ("qwen3", '<tool_call>{"name": "run", "cmd": "ls", "n": 3}</tool_call>', LS_3),
        (
            "qwen3",
            '<tool_call>{"function": {"name": "run", "args": {"cmd": "ls"}}}</tool_call>',
            LS,
        ),
        ("python", PYTHON.format("'ls', 3"), LS_3),
        ("python", PYTHON.format("cmd='it\\'s \\x41\\n'"), {"cmd": "it's A\n"}),
        ("python", PYTHON.format('cmd="""a "b"\nc"""'), {"cmd": 'a "b"\nc'}),
        ("python", PYTHON.format("cmd=r'\\n'"), {"cmd": "\\n"}),
        ("python", PYTHON.format("paths=('a', 'b'), n=None"), {"paths": ["a", "b"], "n": None}),
        ("python", PYTHON.format(""), {}),
        ("llama", '<|python_tag|>run.call(cmd="ls")', LS),
        ("llama", '[run(cmd="ls", n=3)]', LS_3),
    ],
)
def test_slips_that_models_make(name, text, meant):
    assert outcome(reader(name)(text)) == ("", [meant])


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize(
    "wrapped", ["```json\n{}\n```", "```\n{}\n```\n", "{}", "<tools>\n{}\n</tools>", "[{}]"]
)
def test_a_reply_that_is_only_a_json_call_of_an_offered_tool_is_a_call(name, wrapped):
    text = wrapped.format('{"name": "run", "arguments": {"cmd": "ls"}}')
    assert outcome(reader(name)(text)) == ("", [LS])
    other = text.replace("run", "walk")
    assert outcome(reader(name)(other)) == (other, [])


@pytest.mark.parametrize(
    ("body", "cmd"),
    [
        ("<cmd>ls</cmd>\n<n>3</n>", "ls"),
        ("<parameter=cmd>\nls\n</cmd>\n<parameter=n>\n3\n</n>", "ls"),
        ("<parameter=cmd>ls</cmd>\n<parameter=n>3</parameter>", "ls"),
        ("<parameter=cmd>\na</cmd>\n</parameter>\n<parameter=n>3</parameter>", "a</cmd>"),
        ("<parameter=cmd>\n<cmd>a</cmd>\n<parameter=n>\n3\n</parameter>", "<cmd>a</cmd>"),
    ],
)
def test_a_value_may_be_closed_with_its_own_key(body, cmd):
    text = f"<tool_call>\n<function=run>\n{body}\n</function>\n</tool_call>"
    assert outcome(reader("qwen3.5")(text)) == ("", [{"cmd": cmd, "n": 3}])
