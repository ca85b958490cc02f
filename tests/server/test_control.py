"""llama-server's "answer now" and prefill progress."""

import pytest

from ds4.service.events import Output
from tests.server.deployment import (
    ANSWER,
    BODIES,
    HELLO,
    assert_refused,
    deploy,
    held,
    parse_frames,
)
from tests.support.script import Script

CONTROL = "/v1/chat/completions/control"


@pytest.fixture(scope="module")
def ponderer(tiny_model):
    with deploy(tiny_model(script=Script(thinking="endless")), prefill_chunk=64) as deployment:
        yield deployment


def test_answer_now_closes_a_running_thought(ponderer):
    create = ponderer.openai.chat.completions.create
    with held(ponderer, Output, after=2) as (reached, released):
        stream = create(model="any", messages=HELLO, stream=True, max_tokens=40)
        chunks = [next(stream)]
        reached.wait()
        assert ponderer.post(CONTROL, id=chunks[0].id, action="reasoning_end") == {"success": True}
        released.set()
        chunks += stream
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == ANSWER
    assert chunks[-1].choices[0].finish_reason == "stop"
    assert chunks[-1].timings["predicted_n"] < 16
    ponderer.settle()
    assert ponderer.post(CONTROL, id=chunks[0].id, action="reasoning_end")["success"] is False


@pytest.mark.parametrize(
    ("fields", "named"),
    [({"action": "reasoning_end"}, "id"), ({"id": "a", "action": "x"}, "action")],
)
def test_a_malformed_control_is_refused(ponderer, fields, named):
    assert named in assert_refused(ponderer.send(CONTROL, **fields), 400)


@pytest.mark.parametrize("path", ["/v1/chat/completions", "/v1/completions"])
def test_a_stream_that_asks_gets_progress(ponderer, path):
    text = path * 12
    body = {"messages": [{"role": "user", "content": text}], "prompt": text, "max_tokens": 2}
    frames = ponderer.frames(path, **body, return_progress=True)
    reports = [frame["prompt_progress"] for frame in frames if "prompt_progress" in frame]
    done, timings = [report["processed"] for report in reports], frames[-1]["timings"]
    assert len(reports) > 3
    assert all("prompt_progress" in frame for frame in frames[: len(reports)])
    assert set(reports[0]) == {"total", "cache", "processed", "time_ms"}
    assert done == sorted(set(done))
    assert done[0] == reports[0]["cache"] == timings["cache_n"]
    assert done[-1] == reports[0]["total"] == timings["cache_n"] + timings["prompt_n"]
    assert not any("prompt_progress" in frame for frame in ponderer.frames(path, **body))


def test_progress_leaves_the_sdks_message_whole(ponderer):
    fields = {"messages": [{"role": "user", "content": "Long " * 40}], "reasoning_effort": "none"}
    stream = ponderer.openai.chat.completions.stream
    with stream(model="any", **fields, extra_body={"return_progress": True}) as events:
        message = events.get_final_completion().choices[0].message
    assert (message.role, message.content) == ("assistant", ANSWER)


@pytest.mark.parametrize(
    ("path", "key"), [("/v1/messages", "message"), ("/v1/responses", "response")]
)
def test_answer_now_works_on_the_other_apis(ponderer, path, key):
    body = BODIES[path] | {"stream": True, "thinking": {"type": "adaptive"}}
    with (
        held(ponderer, Output, after=2) as (_, released),
        ponderer.http.stream("POST", path, json=body) as response,
    ):
        frames = (frame for line in response.iter_lines() for frame in parse_frames(line))
        assert ponderer.post(CONTROL, id=next(frames)[key]["id"], action="reasoning_end")["success"]
        released.set()
        rest = str(list(frames))
    assert "landlubber" in rest


def test_a_stream_that_asks_gets_timings_with_each_piece_of_text(ponderer):
    path = "/v1/chat/completions"
    _, *pieces, last = ponderer.frames(path, max_tokens=6, timings_per_token=True)
    counts = [piece["timings"]["predicted_n"] for piece in pieces]
    assert counts == sorted(counts)
    assert counts[0] < counts[-1] == last["timings"]["predicted_n"] == 6
    assert pieces[-1]["timings"]["predicted_per_second"] > 0
    assert not any("timings" in frame for frame in ponderer.frames(path, max_tokens=6)[:-1])
