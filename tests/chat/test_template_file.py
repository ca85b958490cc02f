import io
import json

import pytest

import ds4
from ds4.chat.prompt.template import load_template
from ds4.cli.main import main
from ds4.errors import Ds4Error
from tests.chat.vendors import custom

TEMPLATE = "{% for m in messages %}\n{{ m.content }}\n{% endfor %}Ahoy"


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("mine.jinja", TEMPLATE.encode()),
        ("mine.txt", TEMPLATE.replace("\n", "\r\n").encode("utf-16")),
        ("MINE.JSON", json.dumps({"chat_template": TEMPLATE}).encode()),
        ("tokenizer_config.json", json.dumps({"chat_template": TEMPLATE}).encode("utf-8-sig")),
    ],
)
def test_a_template_is_read_as_people_save_it(tmp_path, name, data):
    (tmp_path / name).write_bytes(data)
    assert load_template(custom(None).tokenizer, tmp_path / name).source == TEMPLATE


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("missing.jinja", None, "No such file"),
        ("broken.jinja", "\n{% for %}", "line 2"),
        ("go.tmpl", "{{ .Prompt }}", "line 1"),
        ("deaf.jinja", "Hello", "leaves out the user's message"),
        ("slip.json", '{"chat_template": "x",\n}', r"not valid JSON.*line \d"),
        ("other.json", "{}", "chat_template"),
    ],
)
def test_a_bad_file_is_named_with_its_cause(tmp_path, name, text, cause):
    if text:
        (tmp_path / name).write_text(text)
    with pytest.raises(Ds4Error, match=f"{name}.*{cause}"):
        load_template(custom(None).tokenizer, tmp_path / name)


def test_the_file_replaces_the_models_template(tiny_model, tmp_path, capsys, monkeypatch):
    path, file = tiny_model().path, tmp_path / "mine.jinja"
    file.write_text(TEMPLATE)
    # The scripted model goes on from the template's last word.
    with ds4.load(path, chat_template=file) as model:
        assert model.chat("Hi").text == " matey, yo-ho landlubber!"
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO()))
    main(["-m", str(path), "--chat-template", str(file), "-p", "Hi", "--dump-tokens"])
    assert capsys.readouterr().out.endswith("'Ahoy'\n")
