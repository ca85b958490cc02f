import pytest

from ds4.chat.conversation import Infill
from ds4.errors import RequestError
from tests.chat.vendors import Vendor, custom

GAP = Infill("def f(", "):\n", middle="x")
QWEN = "<|fim_prefix|> <|fim_suffix|> <|fim_middle|> <|repo_name|> <|file_sep|>"


def model_with(markers, bos=None):
    return custom(None, Vendor(None, "</s>", unflagged=markers, bos=bos))


@pytest.mark.parametrize(
    ("markers", "expected"),
    [
        (QWEN, "<|fim_prefix|>def f(<|fim_suffix|>):\n<|fim_middle|>x"),
        (
            "<fim_prefix> <fim_suffix> <fim_middle>",
            "<fim_prefix>def f(<fim_suffix>):\n<fim_middle>x",
        ),
        (
            "<｜fim▁begin｜> <｜fim▁hole｜> <｜fim▁end｜>",
            "<｜fim▁begin｜>def f(<｜fim▁hole｜>):\n<｜fim▁end｜>x",
        ),
        ("▁<PRE> ▁<SUF> ▁<MID> ▁<EOT>", "▁<PRE>def f(▁<SUF>):\n▁<MID>x"),
        ("[PREFIX] [SUFFIX] [MIDDLE]", "[SUFFIX]):\n[PREFIX]def f(x"),
    ],
)
def test_each_family_gets_its_own_order_and_stop_tokens(markers, expected):
    model = model_with(markers, bos="<s>")
    prompt = model.format.infill_prompt(GAP)
    assert model.format.can_infill
    assert prompt.tokens == model.reference.encode(expected)
    assert model.format.decode(prompt.tokens) == "<s>" + expected
    stops = {model.format.decode([id]) for id in prompt.stop_ids}
    assert stops == set(markers.split()) - {"[MIDDLE]"}


@pytest.mark.parametrize(
    ("markers", "head"),
    [
        (QWEN, "<|repo_name|>project\n<|file_sep|>a.py\nA = 1\n<|file_sep|>current\n"),
        (
            "<|fim_prefix|> <|fim_suffix|> <|fim_middle|> <|file_separator|>",
            "<|file_separator|>a.py\nA = 1\n<|file_separator|>current\n",
        ),
        ("<|fim_prefix|> <|fim_suffix|> <|fim_middle|>", "# a.py\nA = 1\n\n"),
    ],
)
def test_other_files_come_first_and_end_at_a_mark(markers, head):
    format = model_with(markers).format
    prompt = format.infill_prompt(Infill("b", "c", files=(("a.py", "A = 1"),)))
    assert prompt.text == f"{head}<|fim_prefix|>b<|fim_suffix|>c<|fim_middle|>"
    assert [format.decode(prompt.tokens[:mark]) for mark in prompt.marks] == [
        f"{head}<|fim_prefix|>"
    ]


def test_code_that_spells_a_marker_stays_text():
    model, code = model_with(QWEN), QWEN + "</s>"
    prompt = model.format.infill_prompt(Infill(code, code, code, ((code, code),)))
    assert model.format.decode(prompt.tokens).count(code) == 5
    assert sum(token in model.tokenizer.added.values() for token in prompt.tokens) == 6


def test_a_model_without_the_tokens_says_so():
    format = custom(None).format
    assert not format.can_infill
    with pytest.raises(RequestError, match="no tokens for filling in the middle"):
        format.infill_prompt(GAP)
