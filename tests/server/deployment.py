"""A tiny model behind a real server, with the clients that talk to it."""

import json
import socket
import threading
import time
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cached_property

import anthropic
import httpx2
import ollama
import openai
import pytest
from prometheus_client.parser import text_string_to_metric_families

from ds4.service.service import Service
from ds4.service.startup import start
from ds4.settings import Settings
from tests.support.script import Script
from tests.support.serving import serving
from tests.support.tiny import TinyModel

THOUGHT = Script().thought_text
ANSWER = Script().answer_text
HELLO = [{"role": "user", "content": "Hello"}]
CITY = {"city": "Tromsø"}
WEATHER = {
    "name": "get_weather",
    "description": "The weather now.",
    "parameters": {
        "type": "object",
        "properties": {"city": {"type": "string"}},
        "required": ["city"],
    },
}
VERDICT = {
    "type": "object",
    "properties": {"verdict": {"enum": ["yes", "no"]}},
    "required": ["verdict"],
    "additionalProperties": False,
}
BODIES = {
    "/v1/chat/completions": {"messages": HELLO},
    "/v1/completions": {"prompt": "Hello"},
    "/v1/responses": {"input": "Hello"},
    "/v1/messages": {"messages": HELLO},
    "/api/chat": {"messages": HELLO, "stream": False},
    "/api/generate": {"prompt": "Hello", "stream": False},
}
"""The least that each generating route needs for a whole reply."""
_ANTHROPIC_ERRORS = {
    400: "invalid_request_error",
    401: "authentication_error",
    403: "permission_error",
    413: "request_too_large",
    429: "rate_limit_error",
}


@dataclass
class Deployment:
    model: TinyModel
    service: Service
    url: str
    http: httpx2.Client
    cleanup: ExitStack

    @cached_property
    def openai(self):
        """It checks every reply and event against the SDK's types, as does `anthropic`."""
        return self._strict(openai.OpenAI, f"{self.url}/v1")

    @cached_property
    def anthropic(self):
        return self._strict(anthropic.Anthropic, self.url)

    @cached_property
    def ollama(self):
        return self.cleanup.enter_context(ollama.Client(self.url, trust_env=False))

    def send(self, path, **fields):
        return self.http.post(path, json=BODIES.get(path, {}) | fields)

    def post(self, path, **fields):
        response = self.send(path, **fields)
        assert response.status_code == 200, response.text
        return response.json()

    def frames(self, path, **fields):
        """The JSON frames of a streamed reply."""
        response = self.send(path, **fields, stream=True)
        assert response.status_code == 200, response.text
        return parse_frames(response.text)

    def settle(self):
        """Returns once the replies read so far are closed and their background work is done."""
        self.http.get("/health")  # The loop closes a reply before it reads another request.
        self.service.wait_until_idle()

    def metrics(self):
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        return {
            ":".join((sample.name, *sample.labels.values())): sample.value
            for family in families
            for sample in family.samples
        }

    def _strict(self, client, url):
        return client(
            base_url=url,
            api_key="unused",
            max_retries=0,
            http_client=self.http,
            _strict_response_validation=True,
        )


@contextmanager
def deploy(model, *, keep_alive=5.0, **settings):
    with ExitStack() as stack:
        service = start(Settings(model=str(model.path), **{"kernels": "off", **settings}))
        stack.callback(service.close)
        url = stack.enter_context(serving(service, keep_alive=keep_alive))
        http = stack.enter_context(httpx2.Client(base_url=url, timeout=120, trust_env=False))
        yield Deployment(model, service, url, http, stack)


@contextmanager
def held(deployment, kind=object, after=0, then=None):
    """Stops the engine thread at an event until the block ends. Then that event raises `then`."""
    service, reached, released = deployment.service, threading.Event(), threading.Event()
    submit, seen = service.submit, []

    def submit_held(request, emit):
        def emit_held(event):
            emit(event)
            if isinstance(event, kind) and not reached.is_set():
                seen.append(event)
                if len(seen) > after:
                    reached.set()
                    released.wait()
                    if then:
                        raise then

        return submit(request, emit_held)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(service, "submit", submit_held)
        try:
            yield reached, released
        finally:
            released.set()


@contextmanager
def raw_request(url, path, body, *, missing=0, header=""):
    data = json.dumps(body).encode()
    length = f"Content-Length: {len(data) + missing}"
    head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\n{header}{length}\r\n\r\n"
    url = httpx2.URL(url)
    with socket.create_connection((url.host, url.port)) as connection:
        connection.sendall(head.encode() + data)
        yield


def error_of(path, response):
    """The message, after checking that the error has its API's shape."""
    body = response.json()
    if path.startswith("/api/"):
        assert list(body) == ["error"]
        return body["error"]
    if path.startswith("/v1/messages"):
        assert (body["type"], set(body["error"])) == ("error", {"type", "message"})
    else:
        assert set(body["error"]) == {"message", "type", "param", "code"}
    return body["error"]["message"]


def assert_refused(response, status):
    assert response.status_code == status, response.text
    path = response.request.url.path
    if path.startswith("/v1/messages"):
        assert response.json()["error"]["type"] == _ANTHROPIC_ERRORS[status]
    return error_of(path, response)


def parse_frames(text):
    lines = (line.removeprefix("data: ") for line in text.splitlines())
    return [json.loads(line) for line in lines if line.startswith("{")]


def wait_until(condition):
    """The test's own timeout ends a wait that never does."""
    while not condition():
        time.sleep(0.005)
