import shutil

import pytest

from ds4.errors import Ds4Error
from ds4.settings import Settings
from tests.support.flags import configured

SAMPLE = """\
version = 1
port = 9000
cors = ["https://a.example", "https://B.example/"]
model = "quick"
model-dir = ["models"]
adapter = "lora"
temp = 0.5
top_k = 7
nothink = true
spec-type = ["ngram-mod", "ngram-simple"]

[models."a/first"]
aliases = ["quick"]
ctx = 1000
top-k = 8
trust-remote-code = true

[models.second]
think = true
temp = 0.25
trust-remote-code = true
spec-ngram-mod-n-min = 3
"""


@pytest.fixture
def write(tmp_path, monkeypatch):
    file = tmp_path / "config.toml"
    monkeypatch.setenv("DS4_CONFIG", str(file))
    return lambda text, encoding="utf-8": file.write_bytes(text.encode(encoding))


@pytest.fixture
def sample(write, tmp_path, tiny_model):
    for name in ("a/first", "b/second"):
        shutil.copytree(tiny_model().path, tmp_path / "models" / name)
    write(SAMPLE)


def of_second(configuration):
    return configuration.other_settings("b/second")


def test_the_file_holds_flags_and_a_models_table_beats_the_rest(sample, tmp_path):
    configuration = configured()
    assert configuration.arguments.port == 9000
    assert configuration.arguments.cors == ["https://a.example", "https://b.example"]
    first = configuration.settings()
    assert (first.model, first.context, first.top_k, first.think) == ("a/first", 1000, 8, False)
    assert (first.adapter, first.trust_remote_code) == (tmp_path / "lora", True)
    assert configuration.catalogue.find("quick").name == "a/first"


def test_one_models_settings_do_not_reach_another(sample):
    flags = ("--chat-template", "x", "--spec-type", "draft-model", "--draft-model", "y")
    for second in (of_second(configured(*flags)), configured("-m", "second").settings()):
        assert (second.context, second.top_k, second.temperature) == (None, 7, 0.25)
        assert (second.think, second.speculation.ngram_mod.n_min) == (True, 3)
        assert second.speculation.types == ("ngram-mod", "ngram-simple")
        assert second.adapter is second.chat_template is second.speculation.draft_model is None
        # Its table has only a short name.
        assert not second.trust_remote_code


def test_flags_win_even_at_their_defaults(sample):
    configuration = configured("--port=8000", "-c50", "--temp", 0, "--spec-type", "auto")
    assert configuration.arguments.port == 8000
    for settings in (configuration.settings(), of_second(configuration)):
        assert (settings.context, settings.temperature) == (50, 0)
        assert settings.speculation.types == ("auto",)


def test_the_key_comes_from_the_flag_then_the_variable_then_the_file(write, monkeypatch):
    write('api-key = "file"')
    assert configured().arguments.api_key == "file"
    monkeypatch.setenv("DS4_API_KEY", "variable")
    assert configured().arguments.api_key == "variable"
    assert configured("--api-key", "flag").arguments.api_key == "flag"


def test_only_the_default_file_may_be_absent(tmp_path, monkeypatch):
    monkeypatch.delenv("DS4_CONFIG")
    for variable in ("HOME", "XDG_CONFIG_HOME"):
        monkeypatch.setenv(variable, str(tmp_path))
    assert configured().settings() == Settings()
    with pytest.raises(Ds4Error, match=r"cannot read .*absent\.toml"):
        configured("--config", tmp_path / "absent.toml")


def test_files_as_editors_save_them(write):
    write("ctx = 99\r\n", "utf-8-sig")
    assert configured().settings().context == 99
    write("ctx = 99", "utf-16")
    with pytest.raises(Ds4Error, match="save it as UTF-8"):
        configured()


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("version = 2", "reads version 1, not 2"),
        ("\nmodel = “x”", "not valid TOML: Invalid value (at line 2"),
        ("max-bach = 1", "did you mean max-batch?"),
        ("port = 70000", "port: needs a whole number from 0 to 65535"),
        ("ctx = true", "ctx: needs a number or a string"),
        ('think = "no"', "think: needs true or false"),
        ("kv-bits = 3", "kv-bits: needs one of 8, 4"),
        ('spec-type = "magic"', "spec-type: --spec-type takes"),
        ("think = true\nnothink = true", "think and nothink set the same"),
        ("[models.a]\nport = 1", 'port in [models."a"] goes above the first table'),
        ("[models.Qwen3.5]\nctx = 9", "with quotes"),
        ("models = 3", "needs a table of its own"),
        ('[models.a]\naliases = "x"\n[models.b]\naliases = ["X"]', "given twice"),
    ],
)
def test_an_error_names_the_file_and_the_cause(write, tmp_path, text, complaint):
    write(text)
    with pytest.raises(Ds4Error) as raised:
        configured()
    assert str(raised.value).startswith(str(tmp_path / "config.toml"))
    assert complaint in str(raised.value)


def test_a_table_that_means_no_model_or_several_gets_a_warning(sample, write, tmp_path, caplog):
    shutil.copytree(tmp_path / "models/a/first", tmp_path / "models/b/first")
    tables = "".join(f"[models.{name}]\nctx = 9\n" for name in ("secnod", "first", "second"))
    write(f'model-dir = "models"\n{tables}')
    configured("-m", "second").settings()
    assert caplog.messages == [
        'The config file\'s [models."secnod"] names no local model. Did you mean b/second?',
        'The config file\'s [models."first"] is ignored: it could be a/first or b/first',
    ]
