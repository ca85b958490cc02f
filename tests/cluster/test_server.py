"""ds4-server on two ranks: replies, idling, and every way of ending."""

import signal
import socket
import time

import psutil
import pytest
from openai import APIError, OpenAI

from ds4.cli import serve
from ds4.service.startup import start
from ds4.settings import Settings
from tests.cluster.ranks import PATIENCE, SERVER, by_hand, launched
from tests.support.script import Script
from tests.support.serving import serving

HYBRID = {"linear_num_key_heads": 2, "num_hidden_layers": 2}


def client_of(url):
    return OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0, timeout=PATIENCE)


def two_turns(url):
    messages, replies = [], []
    with client_of(url) as client:
        for question in ("What is a ring?", "And a mesh?"):
            messages.append({"role": "user", "content": question})
            reply = client.chat.completions.create(model="any", messages=messages, logprobs=True)
            messages.append({"role": "assistant", "content": reply.choices[0].message.content})
            replies.append(reply)
    return replies


def endless_reply(client):
    """A stream that has begun."""
    messages = [{"role": "user", "content": "Go on."}]
    stream = client.chat.completions.create(model="any", messages=messages, stream=True)
    next(chunk for chunk in stream if chunk.choices[0].delta.content)
    return stream


def rank_of(launcher, rank):
    children = psutil.Process(launcher.popen.pid).children()
    return next(child for child in children if child.environ().get("MLX_RANK") == str(rank))


@pytest.fixture
def endless(tiny_model):
    return (*SERVER, "--model", tiny_model(script=Script(endless=True)).path, "--nothink")


def test_a_thinking_chat_matches_one_process_and_sigterm_ends_all(tiny_model, tmp_path):
    model = tiny_model("qwen3_5", config=HYBRID)
    with launched(tmp_path, *SERVER, "--model", model.path) as launcher:
        service = start(Settings(model=str(model.path), kv_disk_space_mb=0))
        try:
            with serving(service) as url:
                expected = two_turns(url)
        finally:
            service.close()
        replies = two_turns(launcher.url())
        rank_of(launcher, 0).terminate()
        launcher.wait()

    for reply, alone in zip(replies, expected, strict=True):
        own, other = reply.choices[0], alone.choices[0]
        assert own.message.reasoning_content == model.script.thought_text
        assert own.message.content == other.message.content == model.script.answer_text
        assert reply.usage.completion_tokens == alone.usage.completion_tokens
        scores = [(each.token, each.logprob) for each in own.logprobs.content]
        assert scores == [
            (each.token, pytest.approx(each.logprob, abs=1e-3)) for each in other.logprobs.content
        ]
    cached = replies[1].usage.prompt_tokens_details.cached_tokens
    assert cached > replies[0].usage.prompt_tokens / 2
    assert "the disk tier is off" in launcher.output
    # The launcher warns of each rank that fails or has to be killed.
    assert "Node with rank" not in launcher.output


def test_an_idle_cluster_sleeps_and_sigint_ends_all(endless, tmp_path):
    with by_hand(tmp_path, *endless) as ranks:
        ranks[0].url()
        processes = [psutil.Process(rank.popen.pid) for rank in ranks]
        # A rank that spins never gives up the CPU, and one that polls hard does so without end.
        before, started = [p.num_ctx_switches().voluntary for p in processes], time.monotonic()
        time.sleep(1)
        after, seconds = (
            [p.num_ctx_switches().voluntary for p in processes],
            time.monotonic() - started,
        )
        assert all(
            0 < end - begin < 300 * seconds for begin, end in zip(before, after, strict=True)
        )

        for process in processes:
            process.send_signal(signal.SIGINT)
        assert [rank.wait() for rank in ranks] == [0, 0]


def test_a_dead_follower_fails_the_open_request_and_ends_the_launch(endless, tmp_path):
    with launched(tmp_path, *endless) as launcher, client_of(launcher.url()) as client:
        leader, stream = rank_of(launcher, 0), endless_reply(client)
        rank_of(launcher, 1).kill()
        with pytest.raises(APIError) as failure:
            list(stream)
        assert failure.value.body["message"]
        launcher.wait()
        assert not leader.is_running()


def test_a_frozen_follower_fails_the_open_request_and_ends_rank_0(endless, tmp_path):
    """As with JACCL, or a pulled cable: nothing reports the loss."""
    with (
        by_hand(tmp_path, *endless, "--step-timeout", 5) as (leader, follower),
        client_of(leader.url()) as client,
    ):
        stream = endless_reply(client)
        follower.popen.send_signal(signal.SIGSTOP)
        with pytest.raises(APIError, match=r"stuck|shutting down"):
            list(stream)
        assert leader.wait() == 1
        assert "ds4-server: the cluster has broken up: a rank has been silent" in leader.output


@pytest.mark.parametrize("victim", [0, 1])
def test_the_survivor_of_an_idle_cluster_exits_by_itself(endless, tmp_path, victim):
    with by_hand(tmp_path, *endless) as ranks:
        ranks[0].url()
        ranks[victim].popen.kill()
        survivor = ranks[1 - victim]
        assert survivor.wait() == 1
        assert "ds4-server: the cluster has broken up" in survivor.output


def test_every_rank_tells_why_start_up_failed(endless, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        with by_hand(tmp_path, *endless, "--port", port) as ranks:
            assert [rank.wait() for rank in ranks] == [1, 1]
    for rank in ranks:
        last = rank.output.splitlines()[-1]
        assert last.startswith(f"ds4-server: rank 0: cannot listen on 127.0.0.1 port {port}")


def test_parallel_needs_ranks(monkeypatch):
    monkeypatch.setattr(serve, "show_log", lambda *args, **kwargs: None)
    with pytest.raises(SystemExit, match="--parallel needs two or more ranks"):
        serve.main(["--parallel", "tensor"])
