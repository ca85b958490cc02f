"""What the suites send, and how figures follow from replies."""

import os
import socket

import pytest

from ds4.bench.client.endpoint import Endpoint
from ds4.bench.client.exchange import TimedReply
from ds4.bench.client.process import listener, peak_memory
from ds4.bench.errors import BenchError
from ds4.bench.figures import show
from ds4.bench.suites.concurrency import served_together, total_rate
from tests.bench.fake_server import fake_server
from tests.bench.small import column, run


def reply(first_at, last_at, ended_at=None):
    return TimedReply(
        sent_at=0,
        first_at=first_at,
        last_at=last_at,
        ended_at=ended_at or last_at,
        chunks=7,
        answer="",
        reasoning="",
        finish_reason="length",
        prompt_tokens=110,
        completion_tokens=21,
        cached_tokens=10,
    )


def test_rates():
    timed = reply(2, 4, 7)
    assert (timed.prefill_rate, timed.decode_rate, timed.wall_rate) == (50, 10, 4)
    assert (timed.first_token_seconds, timed.tail_seconds, timed.total_seconds) == (2, 3, 7)
    assert total_rate([timed, reply(1, 3)]) == 6


@pytest.mark.parametrize(
    ("spans", "together"),
    [
        ([(1, 2.01), (2, 3.01), (3, 4)], 1),
        ([(1, 5), (1.2, 5), (1.4, 5)], 3),
        ([(1, 3), (1, 3), (3, 5), (3, 5)], 2),
    ],
)
def test_replies_served_together(spans, together):
    assert served_together([reply(*span) for span in spans]) == together


def test_prompts_are_unique_and_near_their_size(tmp_path):
    with fake_server(token_seconds=0) as server:
        report = run(server.url, tmp_path, "length", prompt_lengths=(70, 6000), repeats=3)
    assert column(report, "prompt_tokens") == pytest.approx([70, 6000], rel=0.15)
    sent = [body["messages"][0]["content"] for body in server.bodies[-9:-1]]
    assert len(set(sent)) == 6
    standings = [request.standing for request in report.requests if request.suite == "length"]
    assert standings == ["fresh", "fresh", "fresh", "warmed"] * 2


def test_the_next_turn_carries_the_answer_without_the_reasoning(tmp_path):
    with fake_server() as server:
        report = run(server.url, tmp_path, "next-turn")
    opening, following = server.replies[-4], server.bodies[-3]["messages"]
    assert [message["role"] for message in following] == ["user", "assistant", "user"]
    assert opening[0][0] == "reasoning_content"
    assert following[1]["content"] == "".join(word for kind, word in opening if kind == "content")
    cached = column(report, "cached_tokens")
    assert max(cached[:2]) < 20 < 120 < min(cached[2:])
    _, cold, *warm = column(report, "prompt_tokens")
    assert [cold, cold] == pytest.approx(warm, rel=0.1)
    [headline] = report.headlines
    _, cold, _, paused = column(report, "first_token_seconds")
    assert headline.value == paused
    assert f"{show(cold, 's')} cold" in headline.detail


def test_a_first_turn_that_is_all_reasoning_is_asked_again_without(tmp_path):
    with fake_server() as server:
        report = run(server.url, tmp_path, "next-turn", thinking_tokens=3)
    assert None not in column(report, "first_token_seconds")
    assert report.count("fresh") == 5


def test_speculation_keeps_first_requests_apart_from_repeats(tmp_path):
    def draft_repeats(handler, body):
        drafts = 4 if body in handler.server.bodies[:-1] else 0
        handler.server.behavior.timings = {"draft_n_accepted": 2 + drafts, "draft_n_pooled": drafts}

    with fake_server(sabotage=draft_repeats) as server:
        report = run(server.url, tmp_path, "speculation", reply_tokens=4)
    assert column(report, "drafted_percent") == [25, 25, 25]
    assert column(report, "warmed_drafted_percent") == [75, 75, 75]


@pytest.mark.parametrize("gpu_bytes", [None, 5 << 30])
def test_a_local_server_is_sampled_while_it_generates(tmp_path, gpu_bytes):
    with fake_server(gpu_bytes=gpu_bytes, token_seconds=0.006) as server:
        assert listener(Endpoint.parse(server.url)).pid == os.getpid()
        report = run(server.url, tmp_path, "sustained")
    assert column(report, "gpu_bytes") == [gpu_bytes]
    assert 10 << 20 < column(report, "memory_bytes")[0] <= 1.05 * peak_memory(os.getpid())
    assert [chart.title for chart in report.sections[0].charts] == ["CPU", "Memory"]


@pytest.mark.parametrize(
    "url",
    ["localhost:81", "http://localhost:81/v1/", "http://u:p@localhost:81/v1/chat/completions"],
)
def test_urls_as_people_paste_them(url):
    assert str(Endpoint.parse(url)) == "http://localhost:81"


@pytest.mark.parametrize("url", ["", "ftp://localhost", "localhost:port", "localhost:99999"])
def test_a_bad_url_is_named(url):
    with pytest.raises(BenchError, match="URL"):
        Endpoint.parse(url)


def test_a_server_that_is_down_is_one_error(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as closed:
        port = closed.getsockname()[1]
    with pytest.raises(BenchError, match="does not answer"):
        run(f"127.0.0.1:{port}", tmp_path)
