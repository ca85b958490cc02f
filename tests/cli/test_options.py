from dataclasses import fields

import pytest

from ds4.cli import serve
from ds4.cli.options import add_settings, new_parser, read_settings
from ds4.settings import Ngram, NgramMod, Settings


def settings_from(line):
    parser = new_parser("test", "")
    add_settings(parser)
    return read_settings(parser.parse_args(line.split()))


def test_no_flags_are_the_defaults_and_every_setting_has_a_flag():
    assert settings_from("") == Settings()
    parser = new_parser("test", "")
    add_settings(parser)
    flagged = vars(parser.parse_args([])).keys() | {"speculation"}
    assert {field.name for field in fields(Settings)} <= flagged


def test_flags_as_users_of_other_servers_spell_them():
    settings = settings_from(
        "-m org/name -c 4096 -n 99 -t 3 --nothink --kernels off --no-wire --rebuild lazy "
        "--spec-type ngram-mod,ngram-map-k4v --spec-ngram-map-k4v-size-n 8 "
        "--spec-ngram-map-k4v-min-hits 2 --spec-ngram-mod-n-min 0"
    )
    assert (settings.model, settings.context, settings.max_tokens) == ("org/name", 4096, 99)
    assert (settings.threads, settings.think, settings.wire_memory) == (3, False, False)
    assert settings.speculation.types == ("ngram-mod", "ngram-map-k4v")
    assert settings.speculation.ngram_map_k4v == Ngram(8, 48, 2)
    assert settings.speculation.ngram_mod == NgramMod(24, 0, 64)


def test_sampling_flags_have_llama_servers_names():
    assert settings_from(
        "--temp 0 --top-p 0.9 --top-k 5 --min-p 0.1 --repeat-penalty 1.1 --presence-penalty -1 "
        "--frequency-penalty 2 --reasoning-budget -1 --max-tokens 7"
    ) == Settings(
        temperature=0,
        top_p=0.9,
        top_k=5,
        min_p=0.1,
        repetition_penalty=1.1,
        presence_penalty=-1,
        frequency_penalty=2,
        max_tokens=7,
    )


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("--ctx many", "--ctx: needs a whole number"),
        ("--port 70000", "from 0 to 65535"),
        ("--spec-type eagle", "not 'eagle'"),
        ("--spec-type none,auto", "none cannot be listed"),
        ("--spec-type draft-model", "needs --draft-model"),
        ("--spec-type ngram-mod --draft-model x", "--draft-model needs"),
        ("--spec-ngram-mod-n-max 4", "n-min cannot be above"),
    ],
)
def test_a_bad_flag_is_named(line, cause, capsys):
    with pytest.raises(SystemExit) as caught:
        serve.main(line.split())
    assert cause in f"{caught.value.code}{capsys.readouterr().err}"
