"""How Ollama's clients keep, unload, pull and delete models."""

import math
from datetime import UTC, datetime

import ollama
import pytest

from ds4.server.common.keep_alive import read_keep_alive
from tests.server.deployment import (
    HELLO,
    assert_refused,
    wait_until,
)
from tests.server.several import ANSWERS, MB, loaded, several, states
from tests.support.hub import serving_hub


@pytest.mark.parametrize(
    ("spellings", "seconds"),
    [
        ([None, ""], None),
        ([0, 0.0, "0", "0s", "-0m"], 0),
        ([5400, 5400.0, "5400", "90m", "1h30m", "1.5h", "+1h29m60000ms"], 5400),
        ([0.5, "500ms", ".5s", "500000µs"], 0.5),
        ([-1, "-1", "-1m", "-1h30m", 10**400, 1e300], math.inf),
    ],
)
def test_keep_alive_in_each_of_ollamas_spellings(spellings, seconds):
    assert {read_keep_alive(spelling) for spelling in spellings} == {seconds}


@pytest.mark.parametrize("wrong", ["soon", "5 m", "5d", "m", "1h30", True, [5], "1" * 99])
def test_a_wrong_keep_alive_is_ignored_with_a_warning(wrong, caplog):
    assert read_keep_alive(wrong) is None
    assert "keep_alive" in caplog.text


def test_empty_requests_load_and_unload_and_keep_alive_sets_the_expiry(folder):
    with several(folder, idle=600) as server:
        client = server.ollama

        def minutes_left():
            models, now = client.ps().models, datetime.now(UTC)
            return {m.model: (m.expires_at - now).total_seconds() / 60 for m in models}

        assert client.generate("second").done_reason == "load"
        assert 5 < minutes_left()["second"] <= 10 < 1e6 < minutes_left()["first"]
        client.chat("second", HELLO, keep_alive="2h")
        assert 100 < minutes_left()["second"] <= 120
        assert client.chat("second", keep_alive=0).done_reason == "unload"
        client.chat("first", HELLO, keep_alive=0)
        wait_until(lambda: not server.http.get("/health").json()["memory"]["weight_bytes"])
        assert (loaded(server), server.http.get("/health").status_code) == (set(), 200)
        assert client.chat("any", HELLO).message.content == ANSWERS["first"]
        assert minutes_left()["first"] > 1e6


def test_one_model_alone_ignores_keep_alive(talker):
    talker.ollama.generate("any", keep_alive=0)
    talker.ollama.chat("any", HELLO, keep_alive=0)
    assert loaded(talker) == {talker.service.info.name}


def test_without_management_only_a_model_that_is_there_can_be_pulled(roomy, folder):
    assert roomy.ollama.pull("second").status == "success"
    assert [line.status for line in roomy.ollama.pull("first", stream=True)] == ["success"]
    absent = roomy.send("/api/pull", model="owner/absent")
    assert "--allow-model-management" in assert_refused(absent, 403)
    assert "model" in assert_refused(roomy.send("/api/pull"), 400)
    deletion = roomy.http.request("DELETE", "/api/delete", json={"model": "second"})
    assert "--allow-model-management" in assert_refused(deletion, 403)
    assert (folder / "second").exists()


def test_with_management_a_model_is_pulled_used_and_deleted(folder, tmp_path, monkeypatch):
    name = "owner/pulled"
    with (
        serving_hub(name, folder / "second", tmp_path, monkeypatch) as hub,
        several(folder, manages=True) as server,
    ):
        client = server.ollama
        assert client.chat(name, HELLO).model == "first"
        assert not hub.requests
        *_, progress, last = client.pull(name, stream=True)
        assert (last.status, progress.total > 6 * MB) == ("success", True)
        assert client.pull("pulled").status == client.pull("second").status == "success"
        assert client.chat("pulled", HELLO).message.content == ANSWERS["second"]
        with pytest.raises(ollama.ResponseError, match="owner/absent"):
            list(client.pull("owner/absent", stream=True))

        for kept, cause in [("first", "default"), ("second", "deletes nothing"), ("x", "no local")]:
            with pytest.raises(ollama.ResponseError, match=cause):
                client.delete(kept)
        lease = server.service.acquire(server.service.find(name))
        with pytest.raises(ollama.ResponseError, match="in use"):
            client.delete(name)
        lease.release()
        assert client.delete(name).status == "success"
        assert (loaded(server), set(states(server))) == ({"first"}, {"first", "second", "caller"})
        assert not list(tmp_path.glob("models--*"))
