"""A figure that drafts inflated is marked wherever it is shown, and nothing follows from it."""

import re

import pytest

from ds4.bench.comparison import compare
from ds4.bench.render import page, terminal
from ds4.bench.report import Report
from ds4.bench.suites.tables import Figure, middle
from tests.bench.fake_server import fake_server
from tests.bench.small import findings, run

DRAFTS = {"draft_n_accepted": 9}


def marks(report, key):
    return [row.marks.get(key) for row in report.sections[0].rows]


@pytest.mark.parametrize(
    ("server", "mark"),
    [
        ({"timings": DRAFTS}, "drafts"),
        ({"timings": DRAFTS, "loops": True}, "loop"),
        ({"loops": True, "words_per_chunk": 4}, "loop"),
        ({"loops": True}, None),
        ({"loops": True, "timings": {"draft_n_accepted": 0}}, None),
    ],
)
def test_only_drafting_inflates_a_rate(tmp_path, server, mark):
    with fake_server(**server) as server:
        report = run(server.url, tmp_path, "length")
    assert marks(report, "decode_rate") == [mark, mark]
    assert marks(report, "prefill_rate") == [None, None]
    assert report.headlines[0].mark == mark
    assert ("looped" in findings(report)) == (mark == "loop")


def test_no_trend_is_drawn_through_an_inflated_rate(tmp_path, capsys):
    def draft_long_prompts(handler, body):
        handler.server.behavior.timings = DRAFTS if len(str(body)) > 1200 else None

    with fake_server(sabotage=draft_long_prompts) as server:
        run(server.url, tmp_path, "length").save(tmp_path / "report.json")
    report = Report.load(tmp_path / "report.json")
    assert marks(report, "decode_rate") == [None, "drafts"]
    chart = report.sections[0].charts[0]
    assert [len(line.points) for line in chart.series] == [2, 1]
    assert "Decode is" in chart.sentence
    assert "1 marked figure is in the table only" in chart.sentence

    comparison = compare(report, report)
    ratios = [[pair.ratio for pair in pairs][3] for _, pairs in comparison.sections[0].rows]
    assert ratios == [1, None]
    for show, subject in ((terminal.print_report, report), (terminal.print_comparison, comparison)):
        show(subject)
        shown = capsys.readouterr().out
        assert re.search(r"^300 .*†", shown, re.MULTILINE)
        assert not re.search(r"^70 .*†", shown, re.MULTILINE)
        assert "† Sped up by drafts" in shown
    for html in (page.report_page(report), page.comparison_page(comparison)):
        assert re.search(r"tok/s<abbr [^>]*>†", html)
        assert "† Sped up by drafts" in html


def test_no_suite_draws_a_conclusion_from_a_loop(tmp_path):
    def loop(handler, body):
        if "France" not in str(body):
            handler.server.behavior.loops = True

    suites = ("length", "concurrency", "cliff", "speculation", "sustained")
    with fake_server(sabotage=loop, timings=DRAFTS, token_seconds=0.001) as server:
        report = run(server.url, tmp_path, *suites)
    assert all(section.marks == {"loop"} for section in report.sections)
    sentences = " ".join(chart.sentence for each in report.sections for chart in each.charts)
    assert not re.search(
        r"Decode (goes|is)|times (the rate|as much|that)|finished after", sentences
    )


def test_drafts_are_no_fault_where_they_are_the_subject(tmp_path):
    with fake_server(timings={"draft_n_accepted": 4, "draft_n_pooled": 0}) as server:
        report = run(server.url, tmp_path, "speculation", "agent")
    assert [section.marks for section in report.sections] == [set(), set()]


def test_a_comparison_warns_of_a_report_from_before_marks(tmp_path):
    with fake_server(timings=DRAFTS, token_seconds=0) as server:
        report = run(server.url, tmp_path, "length")
    stored = report.model_dump(exclude={"sections": {0: {"rows": {"__all__": {"marks"}}}}})
    [caveat] = compare(Report.model_validate(stored), report).caveats
    assert caveat.startswith("A was written before figures were marked")


def test_a_median_is_marked_unless_most_of_its_figures_are_sound():
    assert middle([Figure(10), Figure(11), Figure(40, "loop")]) == (11, None)
    assert middle([Figure(10), Figure(40, "loop")]) == (25, "loop")
