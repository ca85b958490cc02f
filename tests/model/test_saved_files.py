"""A model's text files as editors save them: the same result, or the file and the cause."""

import codecs

import pytest

import ds4
from ds4.engine.request import Sampling
from ds4.service.startup import start
from ds4.settings import Settings
from tests.support.asking import ask

JSON_FILES = ["config.json", "tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"]


def outcome(folder):
    service = start(Settings(model=str(folder), kernels="off", kv_disk_space_mb=0))
    try:
        answer = ask(service, "Hi", max_tokens=2, sampling=Sampling(temperature=0))
        return answer.started.prompt_tokens, answer.logprobs, service.info.stop_tokens
    finally:
        service.close()


def test_byte_order_marks_and_crlf_change_nothing(model_copy):
    (model_copy / "special_tokens_map.json").write_text('{"eos_token": "<|im_end|>"}')
    clean = outcome(model_copy)
    for path in (*model_copy.glob("*.json"), model_copy / "chat_template.jinja"):
        path.write_bytes(codecs.BOM_UTF8 + path.read_bytes().replace(b"\n", b"\r\n"))
    assert outcome(model_copy) == clean


@pytest.mark.parametrize("name", JSON_FILES)
def test_a_slip_names_its_file_and_its_line(model_copy, name):
    (model_copy / name).write_text('{\n  "version": "1.0",\n  oops\n}')
    with pytest.raises(ds4.ModelError, match=f"/my-model/{name} is not valid JSON .*line 3"):
        outcome(model_copy)


@pytest.mark.parametrize(
    ("name", "encoding"), [("tokenizer.json", "utf-16"), ("chat_template.jinja", "cp1252")]
)
def test_another_encoding_is_named(model_copy, name, encoding):
    path = model_copy / name
    path.write_text(path.read_text().replace("assistant", "réponse"), encoding)
    with pytest.raises(ds4.ModelError, match=f"/my-model/{name} is not UTF-8"):
        outcome(model_copy)


def test_a_wrong_value_is_named_with_the_files_that_may_hold_it(model_copy):
    (model_copy / "tokenizer_config.json").write_text('{"eos_token": 5}')
    with pytest.raises(ds4.ModelError, match=r"eos_token.*check .*tokenizer_config\.json"):
        outcome(model_copy)


@pytest.mark.parametrize("content", [b'{"temperature": 0.7,}', b"", b"[]", b"\xff\x00\xfe"])
def test_a_broken_generation_config_is_ignored_with_one_warning(model_copy, caplog, content):
    clean = outcome(model_copy)
    (model_copy / "generation_config.json").write_bytes(content)
    assert outcome(model_copy)[:2] == clean[:2]
    (warning,) = caplog.messages
    assert f"{model_copy}/generation_config.json is not" in warning
