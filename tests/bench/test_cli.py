"""The command, the stored report and the pages."""

import json
import re
import signal
import subprocess
import sys
from dataclasses import asdict, replace
from html.parser import HTMLParser
from importlib.metadata import version
from pathlib import Path

import psutil
import pytest

from ds4.bench import cli, versus
from ds4.bench.comparison import Pair, compare
from ds4.bench.errors import BenchError
from ds4.bench.launch import launch
from ds4.bench.render.markdown import versus_page
from ds4.bench.render.page import comparison_page, report_page
from ds4.bench.render.plot import BOTTOM, plot
from ds4.bench.report import Chart, Report, Series
from ds4.bench.suites import SUITES
from ds4.bench.versus import OURS, PEER
from ds4.kernels.verdict import Verdict
from tests.bench.fake_server import fake_server
from tests.bench.small import SMALL, run
from tests.support.script import Script

SAMPLE = Path(__file__).with_name("report-v1.json")


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.attributes, self.text = [], set(), ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes |= {name for name, _ in attributes}

    def handle_data(self, data):
        self.text += data


@pytest.fixture(autouse=True)
def small_quick_run(monkeypatch):
    monkeypatch.setattr(cli, "QUICK", SMALL)


def test_with_no_url_it_starts_and_stops_a_real_server(tiny_model, tmp_path, capsys):
    model = tiny_model(script=Script(answer=("Paris", " is", " its", " seat.")))
    before = set(psutil.Process().children())
    flags = ["-m", str(model.path), "-t", "1", "--quick", "--out", str(tmp_path)]
    assert cli.main(flags) == 0
    assert set(psutil.Process().children()) <= before

    report = Report.load(tmp_path / "report.json")
    assert [section.suite for section in report.sections] == list(SUITES)
    assert {request.standing for request in report.requests} == {"fresh", "warmed", "check"}
    assert "idle-switch" not in {finding.code for finding in report.all_findings}
    assert "--threads=1" in report.server["started as"]
    assert "kernels" in report.server
    paused = report.sections[4].rows[-1].values
    assert paused["cached_tokens"] > SMALL.conversation_tokens / 2
    _, cold, *_ = report.sections[4].rows
    assert cold.values["computed_tokens"] > 4 * paused["computed_tokens"]
    shown = capsys.readouterr().out
    summary = shown[shown.rindex(report.model) :]
    assert all(
        label in summary for label in ("Next turn", "cold", "Agent's wait", "Agent's prefill")
    )
    assert "Served at once" in shown
    assert "The cliff is a" in shown


def test_versus_gives_a_table_to_share(tiny_model, tmp_path, capsys, monkeypatch):
    plan = replace(SMALL, prompt_lengths=(70,), callers=(2,), agent_system_characters=0)
    monkeypatch.setattr(cli, "QUICK", plan)
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "absent"))
    model = tiny_model(script=Script(answer=("Paris", " is", " its", " seat.")))
    before = set(psutil.Process().children())
    assert cli.main(["versus", "-m", str(model.path), "--quick", "--out", str(tmp_path)]) == 0
    assert set(psutil.Process().children()) <= before

    shared = capsys.readouterr().out
    assert shared == (tmp_path / "versus.md").read_text()
    assert f"Model: {model.path.name} " in shared
    assert not re.search(r"\w/\w+/", shared)
    assert all(fact in shared for fact in (f"mlx-lm: {version('mlx-lm')}", "cores: ", "Kernels: "))
    ours, theirs = (Report.load(tmp_path / name / "report.json") for name in (OURS, PEER))
    shares = [report.sections[3].rows[-1].values["computed_percent"] for report in (ours, theirs)]
    assert "| Agent's prompts computed | {:.0f}% | {:.0f}% |".format(*shares) in shared
    sizes = [
        [request.prompt_tokens for request in report.requests if request.suite == "length"]
        for report in (ours, theirs)
    ]
    assert sizes[0] == sizes[1]


def test_the_shared_table_has_verdicts_but_no_text_that_could_hold_a_path(tmp_path):
    private = "/Users/someone/model"
    with fake_server(capital=private, model=private, token_seconds=0) as server:
        report = run(server.url, tmp_path, *versus.SUITES, callers=(1,))
    verdicts = [Verdict("matvec", "4|8", "kept", 1.5), Verdict("rope", "", "failed", None, private)]
    doctor = {
        "model": {"name": private, "architecture": "llama", "quantization": None},
        "kernels": f"stock ops, because {private}/kernels.so did not load",
        "verdicts": [asdict(verdict) for verdict in verdicts],
    }
    model = versus.Model("model", Path(private))
    memory = Pair(report.headlines[0].measure, 1, 1)
    shared = versus_page(versus.Match(model, compare(report, report), memory, doctor, SMALL))
    assert "someone" not in shared
    assert "| matvec | 4\\|8 | kept | 1.50× |\n| rope |  | failed | – |" in shared
    assert "Do not trust these figures" in shared


def test_a_server_that_cannot_start_shows_its_log(tmp_path):
    command = [sys.executable, "-c", "raise SystemExit('no such model')"]
    with pytest.raises(BenchError, match="no such model"), launch(command, tmp_path / "log"):
        pass


def test_server_text_stays_text(tmp_path, capsys):
    hostile = '<script>alert(1)</script><img src=x> [/bold] "\x1b[2J'
    with fake_server(capital=hostile, model=hostile) as server:
        flags = ["--url", server.url, "--quick", "--only", "thinking", "--out", str(tmp_path)]
        assert cli.main(flags) == 1
    assert cli.main(["compare", str(tmp_path), str(tmp_path), "--out", str(tmp_path)]) == 0
    for name in ("report.html", "compare.html"):
        page = Page((tmp_path / name).read_text())
        assert not {"script", "img", "link"} & set(page.tags)
        assert not {"src", "href"} & page.attributes
        assert "<script>alert(1)</script>" in page.text
        assert "Do not trust these figures" in page.text
    shown = capsys.readouterr().out
    assert "[/bold]" in shown
    assert "\x1b" not in shown


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_an_interrupted_run_keeps_what_it_measured(tmp_path, monkeypatch, number):
    def interrupt(bench):
        signal.raise_signal(number)

    monkeypatch.setitem(SUITES, "cliff", interrupt)
    with fake_server() as server:
        flags = ["--url", server.url, "--quick", "--only", "thinking,cliff", "--out", str(tmp_path)]
        assert cli.main(flags) == 130
    report = Report.load(tmp_path / "report.json")
    assert [section.suite for section in report.sections] == ["thinking"]


def test_help_does_not_load_mlx():
    command = [sys.executable, "-X", "importtime", "-m", "ds4.bench", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "--ctx-start" in done.stdout
    assert "ds4.bench.flags" in done.stderr
    assert " mlx" not in done.stderr


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--quick --ctx-max 5", "--ctx-max is for engine mode and --quick for server mode"),
        ("--url localhost:1 --kernels off", "--kernels cannot change"),
        ("--url localhost:1 --spec-type none", "--spec-type cannot change"),
        ("--only length,cleff", "'cleff' is not one of"),
        ("--step-mul nan", "'nan' is not a number of at least 1"),
        ("--ctx-max 2k", "'2k' is not a whole number"),
        ("--system hi", "--system needs --chat-prompt-file"),
    ],
)
def test_bad_flags_are_named(flags, cause, capsys):
    with pytest.raises(SystemExit):
        cli.main(flags.split())
    assert cause in capsys.readouterr().err


def test_a_version_1_report_opens():
    report = Report.load(SAMPLE)
    assert report.headlines[0].value == 40
    page = Page(report_page(report))
    assert (page.tags.count("polyline"), page.tags.count("figure")) == (2, 2)
    assert "40.0 tok/s" in page.text
    assert "one at a time" in page.text


@pytest.mark.parametrize(
    ("stored", "cause"),
    [
        ("{", "is not JSON"),
        ("[]", "is not a ds4-bench report"),
        ('{"version": 2}', "upgrade ds4"),
        ('{"version": 1}', "created: Field required"),
    ],
)
def test_a_bad_report_is_named(tmp_path, capsys, stored, cause):
    (tmp_path / "report.json").write_text(stored)
    assert cli.main(["compare", str(SAMPLE), str(tmp_path)]) == 1
    assert cause in capsys.readouterr().err


def test_a_comparison_gives_ratios_by_row():
    stored = json.loads(SAMPLE.read_text())
    length, _ = stored["sections"]
    length["rows"] = length["rows"][1:]
    length["rows"][0]["values"] |= {"decode_rate": 60, "first_token_seconds": 3}
    stored |= {"sections": [length], "settings": {"repeats": 1}}
    comparison = compare(Report.load(SAMPLE), Report.model_validate(stored))
    [section] = comparison.sections
    assert [[(pair.ratio, pair.verdict) for pair in pairs] for _, pairs in section.rows] == [
        [(None, None), (None, None)],
        [(1.5, "worse"), (2, "better")],
    ]
    text = Page(comparison_page(comparison)).text
    for expected in ("2.00× better", "30.0 tok/s → 60.0 tok/s", "concurrency", "repeats"):
        assert expected in text


def test_charts_start_at_zero_and_share_a_scale_when_compared():
    def chart(*heights):
        line = Series(label="rate", unit="tok/s", points=list(enumerate(heights)))
        return Chart(title="", sentence="", series=[line])

    low, high = chart(0, 10), chart(20, 40)
    heights = [BOTTOM - point.y for point in plot(low, [high]).traces[0].points]
    heights += [BOTTOM - point.y for point in plot(high, [low]).traces[0].points]
    assert heights == pytest.approx([0, heights[1], 2 * heights[1], 4 * heights[1]], abs=0.3)
