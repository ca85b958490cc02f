"""The agent suite: what it sends, and what it makes of each kind of server."""

import json
import re
from itertools import pairwise

import pytest

from ds4.bench.client.stream import Stream, Usage
from ds4.bench.comparison import compare
from ds4.bench.errors import BenchError
from ds4.bench.launch import ds4_command, launch
from ds4.bench.suites import agent
from ds4.bench.suites.agent_script import STEPS, Turn, continued
from scripts.performance.agent import check_same_work
from tests.bench.fake_server import fake_server
from tests.bench.small import benching, column, findings, run
from tests.support.script import Script

CALL = ("read", {"path": "orders.py"})


def streamed(*deltas):
    lines = [f"data: {json.dumps({'choices': [{'delta': delta}]})}" for delta in deltas]
    stream = Stream(0, list(enumerate([*lines, "data: [DONE]"], 1)), 9)
    return stream.reply(Usage(prompt_tokens=9, completion_tokens=9))


def piece(index=0, **function):
    return {"tool_calls": [{"index": index, "id": f"id{index}", "function": function}]}


def test_a_recurrent_model_computes_only_what_each_step_adds(tiny_model, tmp_path):
    """A scripted assistant turn would part from the cache, and show here as more work."""
    model = tiny_model("qwen3_5", script=Script(call=CALL))
    command = ds4_command(["-m", str(model.path), "-t", "1", "--spec-type", "none"])
    with (
        launch(command, tmp_path / "log") as server,
        benching(str(server.endpoint), tmp_path) as bench,
    ):
        rows = {row.label: row.values for row in agent.run(bench).rows}
    whole, steps = rows.pop("session"), list(rows.values())
    assert list(rows) == list(STEPS)
    assert rows["task"]["calls"] == 1
    assert rows["task"]["computed_percent"] > 85
    generated = rows["task"]["prompt_tokens"] + rows["task"]["completion_tokens"]
    assert rows["read 1"]["computed_tokens"] <= rows["read 1"]["prompt_tokens"] - generated + 1
    assert rows["regenerate"]["computed_tokens"] == 1
    computed, prompt = (sum(s[key] for s in steps) for key in ("computed_tokens", "prompt_tokens"))
    assert whole["computed_percent"] == pytest.approx(100 * computed / prompt)
    assert whole["total_seconds"] == pytest.approx(sum(step["total_seconds"] for step in steps))


def test_every_server_gets_the_same_script_and_pauses(tmp_path, monkeypatch):
    sent, pauses = [], []
    for reports_cache in (True, False):
        with (
            fake_server(same_story=True, reports_cache=reports_cache) as server,
            benching(server.url, tmp_path, tool_seconds=1, reading_seconds=7) as bench,
        ):
            monkeypatch.setattr(agent, "time", type("Clock", (), {"sleep": pauses.append}))
            agent.run(bench)
        sent.append(server.bodies[-len(STEPS) :])
    untagged = [re.sub(r'"\d{6}\. ', '"', json.dumps(bodies)) for bodies in sent]
    assert sent[0] != sent[1]
    assert untagged[0] == untagged[1]
    assert pauses == [1, 1, 1, 1, 7, 0.05] * 2
    histories = [body["messages"] for body in sent[0]]
    assert all(later[: len(earlier)] == earlier for earlier, later in pairwise(histories))
    assert histories[1][-1]["content"].startswith("1\tdef ")
    assert histories[-1] == histories[-2]


@pytest.mark.parametrize("tools", ["dropped", "refused"])
def test_tools_that_do_not_reach_the_prompt_are_listed_as_text(tmp_path, tools):
    with fake_server(tools=tools) as server:
        report = run(server.url, tmp_path, "agent")
    last = server.bodies[-2]
    assert "tools" not in last
    assert "old_string" in last["messages"][0]["content"]
    assert list(findings(report)) == ["no-tools"]
    assert report.usable


def test_a_server_that_reports_no_cache_gets_no_share(tmp_path):
    with fake_server(reports_cache=False) as server:
        report = run(server.url, tmp_path, "agent")
    assert set(column(report, "computed_percent")) == {None}
    assert "does not report cached tokens" in report.sections[0].charts[1].sentence
    assert [headline.measure.label for headline in report.headlines] == ["Agent's wait"]


def test_a_session_that_lost_a_request_gives_no_figure(tmp_path):
    def refuse_the_new_turn(handler, body):
        return "second function" in str(body) and handler.reply(400, "past the context")

    with fake_server(sabotage=refuse_the_new_turn) as server:
        report = run(server.url, tmp_path, "agent")
    assert set(column(report, "total_seconds")) == {None}
    assert "past the context" in findings(report)["failed"]


def test_a_wait_is_marked_if_the_server_drafted_from_earlier_replies(tmp_path):
    with fake_server(timings={"draft_n_pooled": 3}) as server:
        report = run(server.url, tmp_path, "agent")
    assert report.headlines[0].mark == "history"
    assert "in all" not in report.sections[0].charts[0].sentence


def test_a_comparison_says_if_the_sessions_differ(tmp_path):
    with fake_server(token_seconds=0) as server:
        long, short = (run(server.url, tmp_path, "agent", agent_reply_tokens=n) for n in (12, 6))
    assert "different work" in " ".join(compare(long, short).caveats)
    assert compare(long, long).caveats == []


def test_calls_go_back_whole_and_each_gets_a_result():
    reply = streamed(
        {"reasoning": "Look.\n"},
        {"content": "\n\n"},
        piece(name="read", arguments='{"path"'),
        piece(arguments=': "a"}'),
        piece(1, name="bash", arguments="{}"),
        piece(2, name="edit", arguments='{"cut by the limit'),
    )
    said, *results = continued(reply, Turn("tool", "1\tpass"), with_reasoning=True)
    assert (said["content"], said["reasoning_content"]) == ("", "Look.")
    assert [call["function"]["arguments"] for call in said["tool_calls"]] == ['{"path": "a"}', "{}"]
    assert [(r["tool_call_id"], r["content"]) for r in results] == [
        ("id0", "1\tpass"),
        ("id1", "Not run."),
    ]
    interrupted = continued(reply, Turn("user", "Stop."), with_reasoning=False)
    assert [message["role"] for message in interrupted] == ["assistant", "tool", "tool", "user"]
    assert "reasoning_content" not in interrupted[0]


def test_a_first_token_that_waited_for_a_whole_call_is_marked():
    whole = streamed(piece(name="read", arguments="{}"))
    in_pieces = streamed(piece(name="read", arguments=""), piece(arguments="{}"))
    assert agent.totals("", [[whole]]).marks == {"first_token_seconds": "whole-call"}
    assert agent.totals("", [[in_pieces]]).marks == {}


def test_the_performance_table_refuses_servers_that_did_different_work():
    calls = [streamed(piece(name="read", arguments=text)) for text in ('{"a":1}', '{"a": 1}', "{}")]
    check_same_work({"ds4": [[calls[0]]], "peer": [[calls[1]]]})
    with pytest.raises(BenchError, match="peer differs from ds4 in its calls at 'task'"):
        check_same_work({"ds4": [[calls[0]]], "peer": [[calls[2]]]})
