"""Several models in one server, through the real engine and the clients' SDKs."""

import json
import re
import shutil
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import product

import mlx.core as mx
import ollama
import psutil
import pytest

from ds4.errors import ModelError
from ds4.service.models import loader
from ds4.service.models.loader import ModelLoader
from tests.server.deployment import (
    BODIES,
    CITY,
    HELLO,
    WEATHER,
    assert_refused,
    parse_frames,
    raw_request,
    wait_until,
)
from tests.server.several import ANSWERS, CHAT, MB, ONE_AT_A_TIME, loaded, several, states
from tests.support.disk import stored_files
from tests.support.encoders import build_encoder


@contextmanager
def slow_loads(then=None):
    """Loads wait until the event that this yields is set."""
    may_load, load = threading.Event(), ModelLoader.load

    def held(self, model):
        may_load.wait()
        if then:
            raise then
        return load(self, model)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ModelLoader, "load", held)
        try:
            yield may_load
        finally:
            may_load.set()


def test_the_lists_have_every_model_with_the_default_first_and_load_none(folder):
    with several(folder, "second") as server:
        names = ["second", "caller", "first"]
        assert [model.id for model in server.openai.models.list()] == names
        assert [model.id for model in server.anthropic.models.list()] == names
        assert [model.model for model in server.ollama.list().models] == names
        assert server.openai.models.retrieve("first").id == "first"
        shown = server.ollama.show("first")
        assert shown.capabilities == ["completion", "tools", "thinking"]
        assert shown.modelinfo["general.basename"] == "first"
        assert server.http.get("/props?model=first").json()["is_sleeping"]
        assert server.http.post("/api/show").json()["model_info"]["general.basename"] == "second"
        assert states(server) == {"second": "loaded", "caller": "unloaded", "first": "unloaded"}
        assert loaded(server) == {"second"}


def test_every_api_answers_with_the_model_that_is_named(roomy):
    names = [("second", "second"), ("SECOND:latest", "second"), ("haiku", "first")]
    for path, (asked, name) in product(BODIES, names):
        reply = roomy.post(path, model=asked)
        assert reply["model"] == name
        assert ANSWERS[name] in json.dumps(reply)


def test_a_path_or_a_hub_name_gets_the_default_model(roomy, folder, tiny_model):
    names = [tiny_model().path, folder / "second", "../second", "owner/absent", ""]
    assert {roomy.post(CHAT, model=str(name))["model"] for name in names} == {"first"}


def test_tokens_are_counted_by_the_model_that_is_named(roomy):
    def count(model):
        return len(roomy.post("/tokenize", model=model, content="Howdy")["tokens"])

    assert (count("first"), count("second")) == (5, 1)


def test_models_that_fit_together_share_the_budget_and_both_stay(folder):
    with several(folder, memory_mb=24) as server:
        server.post(CHAT, model="second")
        health = server.http.get("/health").json()
        assert health["models"] == {"first": "loaded", "second": "loaded"}
        assert (health["model"], health["memory"]["budget_bytes"]) == ("first", 24 * MB)
        engines = [listing.loaded for listing in server.service.resident()]
        wait_until(lambda: sum(each.status().budget_bytes for each in engines) <= 24 * MB)
        metrics = server.metrics()
        assert metrics["ds4_weight_bytes"] == sum(each.info.weight_bytes for each in engines)
        assert metrics["ds4_model_loaded:second"] == 1


@pytest.mark.usefixtures("real_freezing")
def test_twenty_swaps_under_concurrent_requests_lose_no_cache_and_no_memory(folder, monkeypatch):
    services, resident, start = [], [], loader.start_any

    def counted(*arguments):
        if services:
            # All of the model before has been freed, and not merely closed.
            assert not any(part() for part in services[-1])
            resident.append((mx.get_active_memory(), psutil.Process().memory_info().rss))
        service = start(*arguments)
        services.append([weakref.ref(service), weakref.ref(service.chat_format.tokenizer)])
        return service

    def converse(server, name, topic):
        history, before = [], 0
        while len(services) <= 20:
            question = f"And the {topic}, for time number {len(history)}?"
            history.append({"role": "user", "content": question})
            reply = server.post(CHAT, model=name, messages=history)
            usage, answer = reply["usage"], reply["choices"][0]["message"]["content"]
            assert (reply["model"], answer) == (name, ANSWERS[name])
            turns.append((before, usage["prompt_tokens_details"]["cached_tokens"]))
            before = usage["prompt_tokens"] + 2  # This much needs the rebuild to have finished.
            history.append({"role": "assistant", "content": answer})

    turns = []
    monkeypatch.setattr(loader, "start_any", counted)
    with several(folder, memory_mb=ONE_AT_A_TIME) as server, ThreadPoolExecutor(4) as clients:
        chats = [(name, topic) for name in ANSWERS for topic in ("sea", "wind")]
        for chat in [clients.submit(converse, server, *chat) for chat in chats]:
            chat.result()
    later = [(before, cached) for before, cached in turns if before]
    assert len(later) >= 18
    assert all(cached >= before for before, cached in later)
    (first_active, first_rss), (last_active, last_rss) = resident[3], resident[-1]
    assert last_active - first_active < MB
    assert last_rss - first_rss < 20 * MB  # Sixteen models' weights would be over 100.


def test_a_short_chat_with_a_recurrent_model_resumes_after_it_was_unloaded(tiny_model, tmp_path):
    shutil.copytree(tiny_model("qwen3_5").path, tmp_path / "first")
    with several(tmp_path) as server:
        first = server.post("/api/chat", keep_alive=0)
        wait_until(lambda: not server.service.status().weight_bytes)
        answer = {"role": "assistant", "content": first["message"]["content"]}
        second = server.post("/api/chat", messages=[*HELLO, answer, *HELLO])
        assert second["prompt_eval_cached_count"] > first["prompt_eval_count"]


def test_a_tool_call_is_replayed_as_sampled_after_a_swap(tight):
    tools = [{"type": "function", "function": WEATHER}]
    first = tight.post(CHAT, model="caller", tools=tools)
    message = first["choices"][0]["message"]
    call = message["tool_calls"][0]
    call["function"]["arguments"] = json.dumps(CITY, indent=3)  # As a client may rewrite it.
    tight.post(CHAT, model="first")
    assert loaded(tight) == {"first"}
    result = {"role": "tool", "tool_call_id": call["id"], "content": "Snow"}
    second = tight.post(CHAT, model="caller", tools=tools, messages=[*HELLO, message, result])
    cached = second["usage"]["prompt_tokens_details"]["cached_tokens"]
    assert cached >= first["usage"]["total_tokens"] - 1


@pytest.mark.parametrize(
    ("path", "sign"),
    [
        (CHAT, ": keep-alive"),
        ("/v1/messages", "ping"),
        ("/v1/responses", "response.created"),
        ("/api/chat", '"done":false'),
    ],
)
def test_a_stream_that_waits_for_a_load_gets_keep_alives(tight, path, sign):
    name = "second"
    body = BODIES[path] | {"model": name, "stream": True}
    with slow_loads() as may_load, tight.http.stream("POST", path, json=body) as response:
        lines = response.iter_lines()
        assert sign in next(lines)
        assert states(tight)[name] == "loading"
        health = tight.http.get("/health")
        assert (health.status_code, health.json()["requests"]["waiting"]) == (200, 1)
        may_load.set()
        assert ANSWERS[name].split()[1] in "".join(lines)


def test_a_whole_reply_that_waits_long_is_led_by_newlines(tight):
    name = "second"
    body = BODIES[CHAT] | {"model": name}
    with slow_loads() as may_load, tight.http.stream("POST", CHAT, json=body) as response:
        may_load.set()
        text = response.read().decode()
    assert (text[0], json.loads(text)["model"]) == ("\n", name)


def test_a_client_that_leaves_during_a_load_holds_nothing(tight):
    tight.post(CHAT, model="first")
    with slow_loads(), raw_request(tight.url, CHAT, BODIES[CHAT] | {"model": "second"}):
        wait_until(lambda: tight.service.status().waiting)
    assert tight.post(CHAT, model="first")["model"] == "first"
    wait_until(lambda: not tight.http.get("/health").json()["intake"]["held_bytes"])


def test_a_load_that_fails_late_ends_the_stream_with_its_cause(folder):
    with several(folder, keep_alive=0.02) as server, slow_loads(ModelError("no luck")) as may_load:
        body = BODIES[CHAT] | {"model": "second", "stream": True}
        with server.http.stream("POST", CHAT, json=body) as response:
            may_load.set()
            (frame,) = parse_frames(response.read().decode())
        assert frame["error"]["message"] == "cannot load second: no luck"
        assert server.post(CHAT)["model"] == "first"


def test_a_model_that_cannot_load_says_why_and_leaves_the_others_alone(
    folder, tiny_model, tmp_path
):
    shutil.copytree(folder / "first", tmp_path / "first")
    shutil.copytree(tiny_model(config={"intermediate_size": 16384}).path, tmp_path / "huge")
    config = shutil.copytree(tiny_model().path, tmp_path / "wrong") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"hidden_size": 128}))
    with several(tmp_path, memory_mb=ONE_AT_A_TIME) as server:
        before = server.service.resident()[0].loaded
        for name, cause in [("huge", "raise --memory-mb"), ("wrong", "cannot load wrong: ")]:
            response = server.send(CHAT, model=name, stream=True)
            assert response.status_code == 500
            assert cause in response.json()["error"]["message"]
        assert [listing.loaded for listing in server.service.resident()] == [before]
        assert server.post(CHAT)["model"] == "first"


def test_flags_that_name_files_or_grant_trust_cover_the_default_model_only(folder, tmp_path):
    for name in ANSWERS:
        shutil.copytree(folder / name, tmp_path / name)
    config = shutil.copytree(folder / "second", tmp_path / "coded") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"model_file": "own.py"}))
    (config.parent / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    template = tmp_path / "own.jinja"
    template.write_text("Mine {% for each in messages %}{{ each.content }}\n{% endfor %}")
    drafting = ["--spec-type", "draft-model", "--draft-model", folder / "first"]
    flags = ["--trust-remote-code", "--chat-template", template, *drafting]
    with several(tmp_path, flags=flags) as server:
        for name, is_covered in [("first", True), ("second", False)]:
            prompt = server.post("/apply-template", model=name, messages=HELLO)["prompt"]
            assert prompt.startswith("Mine") == is_covered
            service = server.service.listing(server.service.find(name)).loaded
            assert (service.status().weight_bytes > service.info.weight_bytes) == is_covered
        assert "--trust-remote-code" in server.send(CHAT, model="coded").text
        server.ollama.show("coded")
    assert not (tmp_path / "ran").exists()


def test_an_embedding_model_stays_loaded_while_chat_models_are_swapped(folder, tmp_path):
    for name in ANSWERS:
        shutil.copytree(folder / name, tmp_path / name)
    build_encoder(tmp_path / "embedder")
    with several(tmp_path, memory_mb=ONE_AT_A_TIME + 4) as server:
        client = server.ollama
        assert client.show("embedder").capabilities == ["embedding"]
        vectors = client.embed("embedder", "ahoy").embeddings
        assert client.chat("second", HELLO).model == "second"
        assert loaded(server) == {"embedder", "second"}
        assert client.embed("any", "ahoy").embeddings == vectors
        assert "is an embedding model" in assert_refused(server.send(CHAT, model="embedder"), 400)
        assert client.generate("embedder", keep_alive=0).done_reason == "unload"
        assert loaded(server) == {"second"}


@pytest.mark.parametrize(
    ("flags", "answering"), [([], ["first", "second"]), (["--only-model"], ["first", "first"])]
)
def test_the_command_saves_each_loaded_model_on_sigterm(folder, tmp_path, flags, answering):
    # With the disk tier's own writing stopped, only the shutdown can leave files.
    program = (
        "from ds4.cache.disk.tier import DiskTier as T; from ds4.cli.serve import main;"
        "T.save = lambda *_: None; T.is_overdue = T.is_due_while_busy = False; main()"
    )
    command = [sys.executable, "-c", program, "--model-dir", folder, "-m", "first", *flags]
    command += ["--port=0", "--kernels=off", "--kv-cache-min-tokens=8", "--kv-disk-dir", tmp_path]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            url = next(found[0] for line in process.stderr if (found := re.search("http:.*", line)))
            with ollama.Client(url, trust_env=False) as client:
                assert [client.chat(name, HELLO).model for name in ANSWERS] == answering
        finally:
            process.terminate()
        assert "Traceback" not in process.stderr.read()
    assert process.returncode == 0
    assert len({file.parent for file in stored_files(tmp_path)}) == len(set(answering))


def test_a_model_is_known_to_see_before_it_is_loaded(folder, vision_model, tmp_path):
    shutil.copytree(folder / "first", tmp_path / "first")
    for name in ("seer", "stripped"):
        shutil.copytree(vision_model("qwen3_5").path, tmp_path / name)
    weights = str(tmp_path / "stripped" / "model.safetensors")
    kept = {name: array for name, array in mx.load(weights).items() if "vis" not in name}
    mx.eval(kept)
    mx.save_safetensors(weights, kept)
    with several(tmp_path) as server:
        assert [model.id for model in server.openai.models.list() if model.sees] == ["seer"]
        assert "vision" in server.ollama.show("seer").capabilities
        assert "vision" not in server.ollama.show("stripped").capabilities
        assert loaded(server) == {"first"}
