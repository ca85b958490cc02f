"""The key, origins and host names. Foreign ones are only ever headers sent to loopback."""

import argparse
import socket
from contextlib import contextmanager

import anthropic
import httpx2
import openai
import pytest

from ds4.bench.client.endpoint import Endpoint, lookup
from ds4.cli.access import add_access, read_access
from ds4.server import run
from ds4.server.http.access import Access
from ds4.service.models.registry import Registry
from tests.server.deployment import ANSWER, BODIES, HELLO, assert_refused
from tests.support.serving import serving

KEY = "s3cret-key"
FRIEND = "https://chat.example.com"
GETS = ("/metrics", "/v1/models", "/v1/models/x", "/api/version", "/api/tags", "/api/ps", "/none")
POSTS = (*BODIES, "/v1/messages/count_tokens", "/api/show")


@contextmanager
def client_of(service, **access):
    with serving(service, **access) as url, httpx2.Client(base_url=url, trust_env=False) as http:
        yield http


@pytest.fixture(scope="module")
def locked(talker):
    with client_of(talker.service, key=KEY, origins=[FRIEND]) as http:
        yield http


def flags(*argv):
    parser = argparse.ArgumentParser()
    add_access(parser)
    return read_access(parser.parse_args(argv))


def preflight(http, origin):
    headers = {
        "Origin": origin,
        "Access-Control-Request-Method": "POST",
        "Access-Control-Request-Headers": "authorization,x-stainless-os",
        "Access-Control-Request-Private-Network": "true",
    }
    return http.options("/v1/chat/completions", headers=headers)


@pytest.mark.parametrize("path", GETS + POSTS)
def test_the_key_covers_each_route(locked, path):
    response = locked.request("GET" if path in GETS else "POST", path, json=BODIES.get(path))
    assert "API key" in assert_refused(response, 401)
    assert response.headers["www-authenticate"] == "Bearer"


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Authorization": f"Bearer {KEY}"}, 200),
        ({"Authorization": f"bearer  {KEY}"}, 200),
        ({"x-api-key": KEY}, 200),
        ({"x-api-key": KEY, "Authorization": "Bearer unused"}, 200),
        ({"x-api-key": "unused", "Authorization": f"Bearer {KEY}"}, 200),
        ({"Authorization": f"Basic {KEY}"}, 401),
        ({"Authorization": "Bearer"}, 401),
        ({"x-api-key": KEY[:-1]}, 401),
        ({"x-api-key": KEY + "x"}, 401),
        ({"x-api-key": KEY.upper()}, 401),
        ({"x-api-key": "é".encode()}, 401),
    ],
)
def test_how_the_key_is_sent(locked, headers, status):
    response = locked.get("/v1/models", headers=headers)
    assert response.status_code == status
    assert KEY[:-1] not in response.text


def test_the_sdks_send_the_key_and_know_a_refusal(locked):
    def ask_openai(key):
        client = openai.OpenAI(base_url=f"{url}/v1", api_key=key, http_client=locked)
        return client.chat.completions.create(model="", messages=HELLO).choices[0].message.content

    def ask_anthropic(key):
        client = anthropic.Anthropic(base_url=url, api_key=key, http_client=locked)
        return client.messages.create(model="", messages=HELLO, max_tokens=20).content[0].text

    url = str(locked.base_url).rstrip("/")
    for sdk, ask in [(openai, ask_openai), (anthropic, ask_anthropic)]:
        assert ask(KEY) == ANSWER
        with pytest.raises(sdk.AuthenticationError):
            ask("wrong")


def test_the_page_and_bare_health_need_no_key(locked):
    assert locked.get("/").status_code == 200
    assert locked.get("/page/none.js").status_code == 404
    assert locked.get("/health").json() == {"status": "ok"}


def test_the_benchmark_reads_all_of_health_with_the_key(locked):
    with Endpoint.parse(str(locked.base_url), KEY).connect() as http:
        assert lookup(http, "health", "memory", "weight_bytes") > 0


@pytest.mark.parametrize("path", BODIES)
def test_a_foreign_page_runs_nothing(talker, path):
    before = talker.service.status().forwarded_tokens
    response = talker.http.post(path, json=BODIES[path], headers={"Origin": FRIEND})
    assert "--cors" in assert_refused(response, 403)
    assert "access-control-allow-origin" not in response.headers
    assert talker.service.status().forwarded_tokens == before


@pytest.mark.parametrize(
    "origin",
    [
        "null",
        "",
        "http://localhost.example.com",
        "http://127.0.0.1.example.com",
        "http://notlocalhost",
        "http://chat.example.com",
        "https://chat.example.com:8443",
        "chrome-extension://abcdef",
        "http://[",
    ],
)
def test_foreign_origins(locked, origin):
    assert locked.get("/health", headers={"Origin": origin, "x-api-key": KEY}).status_code == 403
    assert preflight(locked, origin).status_code == 403


@pytest.mark.parametrize(
    "origin",
    [
        FRIEND,
        "http://localhost:3000",
        "https://127.0.0.1",
        "http://[::1]:5173",
        "http://tauri.localhost",
        "tauri://localhost",
        "app://obsidian.md",
        "file://",
        "vscode-webview://1a2b",
    ],
)
def test_allowed_origins_pass_preflight_and_can_read_even_a_refusal(locked, origin):
    asked = preflight(locked, origin)
    assert "x-stainless-os" in asked.headers["access-control-allow-headers"]
    served = locked.get("/v1/models", headers={"Origin": origin, "x-api-key": KEY})
    refused = locked.get("/v1/models", headers={"Origin": origin})
    for response, status in [(asked, 200), (served, 200), (refused, 401)]:
        assert response.status_code == status
        assert response.headers["access-control-allow-origin"] == origin


@pytest.mark.parametrize(
    ("host", "status"),
    [
        ("localhost:8000", 200),
        ("LOCALHOST.", 200),
        ("[::1]:8000", 200),
        ("host.docker.internal:8000", 200),
        (socket.gethostname(), 200),
        ("chat.example.com", 200),
        ("example.com:8000", 403),
        ("localhost.example.com", 403),
        ("[", 403),
    ],
)
def test_host_names_on_loopback(locked, host, status):
    headers = {"Host": host, "Origin": f"http://{host}"}
    assert locked.get("/health", headers={"Host": host}).status_code == status
    assert locked.get("/health", headers=headers).status_code == status


def test_a_star_allows_every_origin_and_host(talker):
    with client_of(talker.service, origins=["*"]) as http:
        response = http.get("/health", headers={"Host": "example.com", "Origin": "null"})
    assert (response.status_code, response.headers["access-control-allow-origin"]) == (200, "null")


def test_beyond_loopback_any_host_passes_and_so_does_its_own_origin():
    access, host = Access(), "studio.example:8000"
    assert access.accepts_host(host, "192.0.2.1")
    assert not access.accepts_host(host, "::ffff:127.0.0.1")
    assert access.accepts_origin(f"http://{host}", host)
    assert not access.accepts_origin("http://studio.example:9000", host)


@pytest.mark.parametrize(
    ("address", "key", "warns"),
    [("0.0.0.0", None, True), ("::", None, True), ("0.0.0.0", KEY, False), ("::1", None, False)],
)
def test_serving_beyond_loopback_without_a_key_warns(
    talker, monkeypatch, caplog, address, key, warns
):
    class Unopened:
        def getsockname(self):
            return address, 8000

    monkeypatch.setattr(run.Server, "run", lambda self, sockets: None)
    run.serve(Registry.of(talker.service), Unopened(), Access(key))
    assert ("--api-key" in caplog.text) == warns


def test_the_flags(monkeypatch):
    assert flags() == Access()
    monkeypatch.setenv("DS4_API_KEY", KEY)
    assert (flags().key, flags("--api-key", "other").key) == (KEY, "other")
    assert KEY not in repr(flags())
    given = flags("--cors", "HTTPS://Chat.example.com:443/, http://a:8080", "--cors", "http://b:80")
    assert given.origins == {FRIEND, "http://a:8080", "http://b"}


@pytest.mark.parametrize(
    "argv",
    [
        ("--api-key", ""),
        ("--api-key", f"{KEY}\n"),
        ("--cors", "example.com"),
        ("--cors", "https://*.example.com"),
        ("--cors", "https://example.com/chat"),
    ],
)
def test_bad_flags_are_named_without_showing_the_key(capsys, argv):
    with pytest.raises(SystemExit):
        flags(*argv)
    error = capsys.readouterr().err
    assert f"argument {argv[0]}" in error
    assert KEY not in error
