"""One life of the ds4-server command: what it logs, and what SIGTERM leaves on disk."""

import os
import re
import signal
import subprocess
import sys
from dataclasses import replace
from types import SimpleNamespace

import httpx2
import pytest

from tests.server.deployment import deploy, parse_frames, raw_request
from tests.support.script import Script
from tests.support.templates import PROMPT_OPENS

KEY, SECRET = "s3cret-key", "my-private-words"
PROMPT = SECRET * 40
CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
QUOTING_TEMPLATE = (
    "{% set said = messages[0].content %}"
    "{{ raise_exception(said) if said.endswith('words?') else '' }}"
)

# Faults that quote the prompt, on each thread that handles one.
PROGRAM = """
from ds4.chat.format import ChatFormat
from ds4.cache.disk.tier import DiskTier
from ds4.cli.serve import main
from ds4.service.choice import Choice
from ds4.service.request_log import RequestLog
import sys

def fail():
    try:
        {}[sys.argv[1]]
    except KeyError as error:
        raise ValueError(sys.argv[1]) from error

push = Choice.push
Choice.push = lambda self, token: fail() if token.logprob is not None else push(self, token)
ChatFormat.count = RequestLog.record = lambda *_: fail()
DiskTier.save = lambda *_: None  # So that only the shutdown can write.
DiskTier.is_overdue = DiskTier.is_due_while_busy = False
main(sys.argv[2:])
"""


@pytest.fixture(scope="module")
def life(tiny_model, tmp_path_factory):
    template = replace(PROMPT_OPENS, text=QUOTING_TEMPLATE + PROMPT_OPENS.text)
    model = tiny_model(script=Script(endless=True), template=template)
    disk = tmp_path_factory.mktemp("disk")
    flags = ["--model", model.path, "--port", "0", "--kernels", "off", "--kv-disk-dir", disk]
    command = [sys.executable, "-c", PROGRAM, SECRET, *flags]
    output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(command, env=os.environ | {"DS4_API_KEY": KEY}, **output) as process:
        try:
            log = ""
            while not (found := re.search("http://.*", log)):
                line = process.stdout.readline()
                assert line, log
                log += line
            seen = use_and_stop(process, found[0])
            log += process.stdout.read()
            process.wait()
        finally:
            process.kill()
    return SimpleNamespace(model=model, disk=disk, log=log, status=process.returncode, **seen)


def use_and_stop(process, url):
    # No connection is used twice, because an unexpected error closes its own.
    headers = {"x-api-key": KEY, "Connection": "close"}
    with httpx2.Client(base_url=url, headers=headers, timeout=120, trust_env=False) as http:
        said = [{"role": "user", "content": SECRET}]
        failures = [
            http.post(COMPLETIONS, json={"prompt": SECRET, "logprobs": 0}),
            http.post("/v1/messages/count_tokens", json={"messages": said}),
        ]
        refusals = [
            http.post(CHAT, json={"messages": [{"role": "user", "content": f"{SECRET}?"}]}),
            http.post(CHAT, json={"messages": [{"role": SECRET, "content": SECRET}]}),
            http.post(CHAT, content=f'{{"messages": {SECRET}'),
            http.post(f"{CHAT}?q={SECRET}", headers={"x-api-key": f"{KEY}x"}),
        ]
        with (
            raw_request(url, COMPLETIONS, {}, missing=10, header=f"x-api-key: {KEY}\r\n"),
            http.stream("POST", COMPLETIONS, json={"prompt": PROMPT, "stream": True}) as reply,
        ):
            lines = reply.iter_lines()
            next(line for line in lines if "Ahoy" in line)
            process.send_signal(signal.SIGTERM)
            last = parse_frames("\n".join(lines))[-1]
    return {"failures": failures, "refusals": refusals, "last": last}


def test_sigterm_ends_streams_and_uploads_and_exits_cleanly(life):
    assert life.last["error"]["message"] == "the server is shutting down"
    assert life.status == 0
    assert "CancelledError" not in life.log


def test_sigterm_saves_the_checkpoint_of_a_running_request(life):
    with deploy(life.model, kv_disk_dir=life.disk) as again:
        timings = again.post(COMPLETIONS, prompt=PROMPT, max_tokens=1)["timings"]
        assert timings["cache_n"] == len(PROMPT) - 1
        assert again.metrics()["ds4_cache_lookups_total:disk"] == 1


def test_the_log_has_tracebacks_but_no_prompt_or_key(life):
    assert [response.status_code for response in life.refusals] == [400, 400, 400, 401]
    for sign in ("Request 1 failed", "Could not follow up", "in count_tokens", "KeyError"):
        assert sign in life.log
    assert SECRET not in life.log
    assert KEY not in life.log


def test_a_client_learns_only_the_type_of_an_unexpected_error(life):
    for response in life.failures:
        assert response.status_code == 500
        assert "ValueError" in response.text
        assert SECRET not in response.text
