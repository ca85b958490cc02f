import logging

import pytest

from tests.chat.replies import ask, feed
from tests.chat.vendors import CHATML, Vendor, custom, vendor

TURNS = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"


def texts(model):
    return [stop.text for stop in model.format.stop_ids.tokens]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("qwen3.5", ["<|endoftext|>", "<|im_end|>"]),
        ("llama", ["<|end_of_text|>", "<|eot_id|>"]),
        ("kimi", ["[EOS]", "<|im_end|>"]),
        ("gemma4", ["<eos>", "<turn|>", "<|tool_response>"]),
        ("gpt-oss", ["<|endoftext|>", "<|return|>", "<|call|>"]),
        ("glm4.6", ["<|endoftext|>", "<|user|>", "<|observation|>"]),
        ("v3.2", ["<｜end▁of▁sentence｜>"]),
        ("mistral", ["</s>"]),
    ],
)
def test_a_template_adds_only_markers_that_end_turns(name, expected):
    assert texts(vendor(name)) == expected


def test_every_file_counts_in_order_and_disagreement_is_reported():
    model = custom(
        TURNS,
        config={"eos_token_id": 7, "text_config": {"eos_token_id": [8, 7]}},
        generation_config={"eos_token_id": [9, 9]},
        tokenizer_config={"eos_token": {"__type": "AddedToken", "content": "<|im_end|>"}},
    )
    stops = model.format.stop_ids
    assert [(stop.id, stop.sources) for stop in stops.tokens] == [
        (7, ("config.json", "config.json text_config")),
        (8, ("config.json text_config",)),
        (9, ("generation_config.json",)),
        (model.tokenizer.token_id("<|im_end|>"), ("tokenizer_config.json", "chat template")),
    ]
    assert stops.ids == {stop.id for stop in stops.tokens}
    (warning,) = stops.warnings
    assert "disagree" in warning
    assert "tokenizer_config.json names <|im_end|>" in warning


def test_files_that_agree_give_no_warning():
    model = custom(TURNS, Vendor(None, "<|im_end|>", "<|im_start|>"))
    assert (texts(model), model.format.stop_ids.warnings) == (["<|im_end|>"], ())


def test_more_tokens_in_the_generation_config_are_no_disagreement():
    model = custom(TURNS, Vendor(None, "<|im_end|> <|endoftext|>"), config={"eos_token_id": 7})
    assert (len(texts(model)), model.format.stop_ids.warnings) == (3, ())


def test_an_unknown_name_or_id_adds_nothing_and_warns():
    model = custom(
        TURNS,
        tokenizer_config={"eos_token": "<|never_trained|>"},
        generation_config={"eos_token_id": [10**6, -1, True]},
    )
    assert texts(model) == ["<|im_end|>"]
    assert len(model.format.stop_ids.warnings) == 4
    assert "<|never_trained|>" in model.format.stop_ids.warnings[-1]


def test_a_marker_that_also_closes_reasoning_is_no_stop():
    harmony = (
        "{# <|channel|>analysis<|message|> #}{% for m in messages %}"
        "<|start|>{{ m.role }}<|message|>{{ m.content }}<|end|>{% endfor %}"
    )
    like = Vendor(None, "<|return|>", "<|start|> <|message|> <|channel|> <|end|>")
    assert texts(custom(harmony, like)) == ["<|return|>"]


def test_a_marker_that_also_opens_a_turn_is_no_stop():
    template = "<|im_start|>{% for m in messages %}{{ m.content }}<|im_end|>{% endfor %}"
    assert texts(custom(template)) == ["<|endoftext|>"]


def test_a_model_without_a_template_gets_chatml_and_is_told(caplog):
    with caplog.at_level(logging.WARNING, "ds4"):
        model = custom(None, CHATML)
    assert "ChatML" in caplog.text
    assert "<|im_end|>" in texts(model)
    expected = "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n"
    assert model.format.prompt(ask("Hi")).text == expected


def test_chatml_ends_a_turn_even_where_its_marker_is_no_token():
    model = custom(None, Vendor(None, "</s>", bos="<s>"))
    prompt = model.format.prompt(ask())
    assert prompt.text.startswith("<s><|im_start|>")
    parser = model.format.parser(prompt, ())
    assert feed(parser, model.encode("Yes.<|im_end|>\nmore")).content == "Yes."
    assert (parser.done, parser.stop_string) == (True, None)
