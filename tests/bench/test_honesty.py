"""Servers with one fault each: the report calls it out, and keeps it out of the figures."""

import json
import threading

import pytest

from ds4.bench.errors import BenchError
from ds4.bench.render.page import report_page
from ds4.bench.suites import SUITES
from tests.bench.fake_server import HEAD, fake_server
from tests.bench.small import benching, column, findings, run


def is_long(body):
    return len(json.dumps(body)) > 1200


def test_a_sound_server_is_accused_of_nothing(tmp_path):
    with fake_server(token_seconds=0.005) as server:
        report = run(server.url, tmp_path, *(set(SUITES) - {"concurrency"}))
    assert findings(report) == {}
    assert {request.standing for request in report.requests} == {"fresh", "warmed", "check"}
    fresh = [request for request in report.requests if request.standing == "fresh"]
    # The agent's tools all open with the same JSON, up to the first description.
    tool_words = 6
    assert all(r.cached_tokens <= len(HEAD) + tool_words * (r.suite == "agent") for r in fresh)


def test_a_queue_is_called_out(tmp_path):
    with fake_server(queues=True, token_seconds=0.008) as server:
        report = run(server.url, tmp_path, "concurrency")
    assert "4 callers one at a time" in findings(report)["queues"]
    assert column(report, "together") == [1, 1]


def test_sharing_is_recognized(tmp_path):
    with fake_server(token_seconds=0.012) as server:
        report = run(server.url, tmp_path, "concurrency", callers=(4,))
    assert "queues" not in findings(report)
    assert "The server shares" in report.sections[0].charts[1].sentence


def test_a_stall_after_the_last_token_is_called_out(tmp_path):
    with fake_server(chat_stall_seconds=0.5) as server:
        report = run(server.url, tmp_path, "cliff")
    stalls = [finding.text for finding in report.all_findings if finding.code == "stall"]
    assert len(stalls) == 1
    assert "chat responses" in stalls[0]


def test_replayed_history_is_called_out_and_kept_from_the_headline(tmp_path):
    with fake_server(replays=True, token_seconds=0.015) as server:
        report = run(server.url, tmp_path, "length", prompt_lengths=(70,))
    assert "replays history" in findings(report)["replay"]
    [fresh] = [request for request in report.requests if request.standing == "fresh"]
    decode = report.headlines[0]
    seconds = fresh.last_token_seconds - fresh.first_token_seconds
    assert (decode.measure.key, decode.value) == ("decode_rate", pytest.approx(15 / seconds, 1e-3))
    assert column(report, "warmed_decode_rate") != [decode.value]


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ({"claims_cached": True}, "more of the prompt cached"),
        ({"same_story": True, "timings": {"draft_n_accepted": 9}}, "may have drafted it"),
        ({"timings": {"draft_n_pooled": 1}}, "drafted from earlier requests"),
    ],
)
def test_a_reply_that_is_not_fresh_gives_no_figure(tmp_path, fault, cause):
    with fake_server(**fault) as server:
        report = run(server.url, tmp_path, "length")
    assert cause in findings(report)["stale"]
    assert report.headlines == []
    assert column(report, "decode_rate") == [None, None]


@pytest.mark.parametrize(
    ("said", "code"),
    [
        ("zq xv kk pw", "garbled"),
        ("Paris \ufffd\ufffd", "garbled"),
        ("Paris!!!!!!!!!!!!!!!!", "garbled"),
        ("Paris.<|im_end|>", "stop-marker"),
        ("Paris.<｜end▁of▁sentence｜>", "stop-marker"),
    ],
)
def test_the_canary_marks_the_run(tmp_path, said, code):
    with fake_server(capital=said, token_seconds=0) as server:
        report = run(server.url, tmp_path)
    assert [finding.code for finding in report.findings if finding.taints] == [code]


def test_text_that_goes_bad_under_load_marks_the_run(tmp_path):
    def corrupt(handler, body):
        if is_long(body):
            handler.server.behavior.capital = "zq xv"

    with fake_server(sabotage=corrupt) as server:
        assert run(server.url, tmp_path, "length").tainted


@pytest.mark.parametrize(("thinks", "cause"), [("always", "switched off"), ("never", "no reason")])
def test_thinking_is_not_compared_if_the_switch_does_nothing(tmp_path, thinks, cause):
    with fake_server(thinks=thinks) as server:
        report = run(server.url, tmp_path, "thinking")
    [section] = report.sections
    assert (section.rows, section.charts) == ([], [])
    assert cause in report_page(report)
    assert ("idle-switch" in findings(report)) == (thinks == "always")


@pytest.mark.parametrize("streams_usage", [True, False])
def test_tokens_are_counted_by_usage_and_not_by_chunks(tmp_path, streams_usage):
    with fake_server(words_per_chunk=4, streams_usage=streams_usage) as server:
        report = run(server.url, tmp_path, "length")
    assert {r.completion_tokens for r in report.requests if r.suite == "length"} == {16}
    assert report.count("fresh") == 2
    assert ("no-usage" in findings(report)) != streams_usage


def test_a_reply_in_one_piece_gives_no_decode_rate(tmp_path):
    with fake_server(words_per_chunk=99) as server:
        report = run(server.url, tmp_path, "length", reply_tokens=40)
    assert "buffered" in findings(report)
    assert column(report, "decode_rate") == [None, None]


def hang(handler):
    handler.reply(200, "")
    while not threading.Event().wait(0.05):
        handler.wfile.write(b": still here\n\n")


@pytest.mark.parametrize(
    ("answer", "cause"),
    [
        (lambda h: h.reply(500, {"error": {"message": "no memory"}}), "HTTP 500: no memory"),
        (lambda h: h.reply(200, 'data: {"error": "engine died"}\n\n'), "engine died"),
        (lambda h: h.reply(200, 'data: {"choices": [{"text": "a"}]}\n\n'), "ended before"),
        (hang, "no complete reply within 1 s"),
    ],
)
def test_a_failure_is_counted_and_gives_no_figure(tmp_path, answer, cause):
    with fake_server(sabotage=lambda handler, body: is_long(body) and answer(handler)) as server:
        report = run(server.url, tmp_path, "length", deadline=1 if answer is hang else 60)
    assert cause in findings(report)["failed"]
    assert [value is None for value in column(report, "prefill_rate")] == [False, True]


def test_a_wave_that_lost_a_caller_gives_no_figure(tmp_path):
    once = threading.Lock()

    def refuse_one(handler, body):
        return is_long(body) and once.acquire(blocking=False) and handler.reply(429, "busy")

    with (
        fake_server(sabotage=refuse_one) as server,
        benching(server.url, tmp_path, short_prompt=300, callers=(4, 2)) as bench,
    ):
        rows = SUITES["concurrency"](bench).rows
    assert [row.values["total_rate"] is None for row in rows] == [True, False]


@pytest.mark.parametrize("garbage", ["data: {not json", 'data: {"choices": 7}', "<html>"])
def test_an_unparsed_reply_is_owned_saved_and_passed_over(tmp_path, garbage):
    def answer(handler, body):
        return is_long(body) and handler.reply(200, f"{garbage}\n: {len(handler.server.bodies)}")

    with fake_server(sabotage=answer) as server:
        report = run(server.url, tmp_path, "length", prompt_lengths=(300, 400, 70))
    first = 1 + [is_long(body) for body in server.bodies].index(True)
    assert (tmp_path / "unparsed-reply.txt").read_text() == f"{garbage}\n: {first}"
    assert "a bug in ds4-bench" in findings(report)["unparsed"]
    assert [report.count(each) for each in ("unparsed", "failed", "fresh")] == [2, 0, 1]


def test_a_line_separator_in_the_text_is_text(tmp_path):
    with fake_server(capital="Paris\u2028is it") as server:
        report = run(server.url, tmp_path)
    assert not report.tainted


def test_no_model_is_named_unless_the_server_insists(tmp_path):
    with fake_server() as server:
        assert run(server.url, tmp_path).model == "fake-model"
    assert not any("model" in body for body in server.bodies)
    with fake_server(strict=True) as server:
        report = run(server.url, tmp_path, "length")
    assert (report.count("fresh"), report.count("failed")) == (2, 0)
    assert "no-extensions" in findings(report)


def test_a_key_is_sent_and_never_recorded(tmp_path):
    with fake_server(api_key="s3cret") as server:
        assert "s3cret" not in run(server.url, tmp_path, api_key="s3cret").model_dump_json()
        with pytest.raises(BenchError, match=r"wrong key.*--api-key"):
            run(server.url, tmp_path)
