"""The embedding and rerank routes, through the real server and the SDKs."""

import json
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from urllib.parse import urlsplit

import httpx2 as httpx
import numpy as np
import ollama
import openai
import pytest

import ds4
from ds4.bench.launch import ds4_command, launch
from ds4.cancellation import AbandonedError, check_cancelled
from ds4.model.encoder import EncoderModel
from ds4.model.library.catalogue import Catalogue
from ds4.server.http.limits import MAX_INPUTS
from ds4.service.models.loader import open_registry
from ds4.settings import Settings
from tests.support.encoders import MAX_TOKENS, VOCABULARY, build_encoder, write
from tests.support.serving import serving

TEXTS = ["The river runs past the mill.", "a", "It rained."]
LONG = "a" * MAX_TOKENS


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    build_encoder(folder / "unit")
    build_encoder(folder / "ranker", reranker=True)
    modules = build_encoder(folder / "raw") / "modules.json"
    write(modules, json.loads(modules.read_text())[:2])
    return folder


@pytest.fixture(scope="module")
def expected(folder):
    with ds4.load(folder / "unit") as model:
        return model.embed(TEXTS)


@contextmanager
def server_of(default, folder):
    settings = Settings(model=str(default), threads=1, kv_disk_space_mb=0)
    models = open_registry(settings, lambda name: settings, Catalogue([folder]), 300)
    with closing(models.pool), serving(models) as url:
        yield url


@pytest.fixture(scope="module")
def url(tiny_model, folder):
    with server_of(tiny_model().path, folder) as url:
        yield url


@pytest.fixture(scope="module")
def client(url):
    with openai.OpenAI(base_url=f"{url}/v1", api_key="unused", max_retries=0) as client:
        yield client


@pytest.fixture(scope="module")
def http(url):
    with httpx.Client(base_url=url, timeout=60) as client:
        yield client


def vectors(reply):
    assert [entry.index for entry in reply.data] == list(range(len(reply.data)))
    return np.array([entry.embedding for entry in reply.data])


def assert_same(actual, expected):
    np.testing.assert_allclose(actual, expected, atol=1e-5)


@pytest.mark.parametrize("options", [{}, {"encoding_format": "float"}], ids=["base64", "float"])
def test_openai_embeddings(client, expected, options):
    reply = client.embeddings.create(model="unit", input=TEXTS, **options)
    assert_same(vectors(reply), expected)
    assert reply.model == "unit"
    assert reply.usage.prompt_tokens == reply.usage.total_tokens == len("".join(TEXTS)) + 6


def test_a_lone_text_token_ids_dimensions_and_prompts(client, expected):
    def embed(given, **options):
        return vectors(client.embeddings.create(model="unit", input=given, **options))

    ids = [0, VOCABULARY["a"], 2]
    for given in ("a", ids, [ids]):
        assert_same(embed(given), expected[1:2])
    assert_same(embed("a", dimensions=8)[0], expected[1, :8] / np.linalg.norm(expected[1, :8]))
    assert_same(embed("a", extra_body={"input_type": "query"}), embed("find: a"))


def test_ollama_embed_gives_unit_vectors_and_its_older_route_the_models_own(url, client, expected):
    sdk = ollama.Client(url)
    reply = sdk.embed("raw:latest", TEXTS)
    assert_same(reply.embeddings, expected)
    assert reply.total_duration >= reply.load_duration > 0
    assert reply.prompt_eval_count == len("".join(TEXTS)) + 6
    own = sdk.embeddings("raw", "a").embedding
    assert np.linalg.norm(own) > 2
    assert_same([own], vectors(client.embeddings.create(model="raw", input="a")))
    assert len(sdk.embed("unit", "a", dimensions=8).embeddings[0]) == 8
    assert sdk.embed("unit", "").embeddings == sdk.embeddings("unit", "").embedding == []
    assert "raw" in {model.model.removesuffix(":latest") for model in sdk.ps().models}
    assert sdk.show("unit").capabilities == ["embedding"]


def test_a_cut_is_never_silent(url, client, http, caplog):
    with pytest.raises(openai.BadRequestError, match=r"input\[1\] is too long.*162 tokens"):
        client.embeddings.create(model="unit", input=["a", LONG])
    with pytest.raises(ollama.ResponseError, match="too long"):
        ollama.Client(url).embed("unit", LONG, truncate=False)
    body = {"model": "unit", "input": [LONG[2:], LONG]}
    reply = http.post("/api/embed", json=body).json()
    assert reply["truncated"] == [1]
    assert_same(*reply["embeddings"])
    assert "Cut 1 of 2 inputs to the 160 tokens" in caplog.text
    assert http.post("/embeddings", json=body | {"truncate": True}).json()["truncated"] == [1]


def test_rerank(http, folder):
    with ds4.load(folder / "ranker") as model:
        scores = model.rerank("why?", TEXTS)
    # The one reranker answers to any name.
    body = {"model": "rerank-v3.5", "query": "why?", "documents": [*TEXTS[:2], {"text": TEXTS[2]}]}
    results = http.post("/v1/rerank", json=body).json()["results"]
    assert [result["index"] for result in results] == list(np.argsort(-scores))
    assert_same([result["relevance_score"] for result in results], np.sort(scores)[::-1])
    reply = http.post("/rerank", json=body | {"top_n": 1, "return_documents": True}).json()
    assert reply["results"] == [results[0] | {"document": {"text": TEXTS[scores.argmax()]}}]
    assert http.post("/v1/rerank", json=body | {"documents": []}).json()["results"] == []


@pytest.mark.parametrize(
    ("path", "body", "field", "words"),
    [
        ("/v1/embeddings", {"model": "text-embedding-3-small"}, "model", "raw, unit"),
        ("/v1/embeddings", {"model": "ranker"}, "model", "is a reranker"),
        ("/v1/embeddings", {"model": "tiny-qwen3"}, "model", "is a chat model"),
        ("/v1/embeddings", {"input": None}, "input", "required"),
        ("/v1/embeddings", {"input": []}, "input", "list of 1 to"),
        ("/v1/embeddings", {"input": ["a", [1]]}, "input", "a text or a list"),
        ("/v1/embeddings", {"input": ["a"] * (MAX_INPUTS + 1)}, "input", str(MAX_INPUTS)),
        ("/v1/embeddings", {"input": [[]]}, "input", "must have token ids"),
        ("/v1/embeddings", {"input": [0, 9906]}, "input", "another tokenizer"),
        ("/v1/embeddings", {"input": [7] * 161}, "input", "161 tokens"),
        ("/v1/embeddings", {"dimensions": 65}, "dimensions", "from 1 to 64"),
        ("/v1/embeddings", {"encoding_format": "int8"}, "encoding_format", "base64"),
        ("/api/embed", {"input": [1]}, None, "input[0]"),
        ("/api/embeddings", {"prompt": LONG}, None, "too long"),
        ("/v1/rerank", {"documents": [{"image": "a"}]}, "documents[0]", "string"),
        ("/v1/rerank", {"documents": [LONG * 2]}, "documents", "too long"),
        ("/v1/rerank", {"top_n": 0}, "top_n", "1"),
        ("/v1/rerank", {"max_tokens_per_doc": 9}, "max_tokens_per_doc", "not supported"),
        ("/v1/chat/completions", {"messages": [{"role": "user", "content": "a"}]}, "model", "chat"),
    ],
)
def test_a_bad_request_is_told_why_in_its_apis_shape(http, path, body, field, words):
    good = {"model": "unit", "input": "a"}
    if path == "/v1/rerank":
        good = {"query": "why?", "documents": ["a"]}
    response = http.post(path, json=good | body)
    error = response.json()["error"]
    assert response.status_code == 400
    if field:
        assert error["param"] == field
    assert words in (error["message"] if field else error)


def test_a_request_opens_no_path(http, tmp_path):
    outside = build_encoder(tmp_path / "outside")
    assert (
        http.post("/v1/embeddings", json={"model": str(outside), "input": "a"}).status_code == 400
    )


@pytest.fixture
def stalled(monkeypatch):
    """Makes a batch of several inputs last until it is cancelled. Returns its two events."""
    began, ended, run = threading.Event(), threading.Event(), EncoderModel.run

    def stall(self, inputs, *rest):
        try:
            for _ in range(3000 * (len(inputs) > 1)):
                began.set()
                check_cancelled()
                ended.wait(0.01)
        except AbandonedError:
            ended.set()
            raise
        return run(self, inputs, *rest)

    monkeypatch.setattr(EncoderModel, "run", stall)
    return began, ended


def test_work_ends_when_the_client_hangs_up(url, client, stalled):
    began, ended = stalled
    body = json.dumps({"model": "unit", "input": TEXTS})
    address = urlsplit(url)
    head = f"POST /v1/embeddings HTTP/1.1\r\nHost: {address.netloc}\r\nContent-Length: {len(body)}"
    with socket.create_connection((address.hostname, address.port)) as connection:
        connection.sendall(f"{head}\r\n\r\n{body}".encode())
        assert began.wait(30)
    assert ended.wait(30)
    assert client.embeddings.create(model="unit", input="a").data


def test_a_shutdown_answers_work_in_progress(folder, stalled):
    with ThreadPoolExecutor() as pool:
        with server_of(folder / "unit", folder) as url:
            reply = pool.submit(httpx.post, f"{url}/api/embed", json={"input": TEXTS}, timeout=60)
            assert stalled[0].wait(30)
        assert reply.result().status_code == 503


@pytest.mark.parametrize("flags", [[], ["--only-model"]])
def test_the_command_serves_an_encoder_as_its_default(folder, expected, tmp_path, flags):
    command = ds4_command(["-m", str(folder / "unit"), *flags])
    with launch(command, tmp_path / "log") as server, server.endpoint.connect() as http:
        reply = http.post("api/embed", json={"model": "any", "input": TEXTS})
        assert_same(reply.json()["embeddings"], expected)
        assert http.get("v1/models").json()["data"][0]["kind"] == "embedding"
        for path in ("health", "metrics", "api/tags", "api/ps"):
            assert http.get(path).status_code == 200
        chat = http.post("v1/completions", json={"prompt": "a"})
        assert "needs a chat model" in chat.json()["error"]["message"]
