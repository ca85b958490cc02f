"""Writes the samples with an installed release: python -m tests.released.record ITS_BIN_FOLDER"""

import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import httpx2
from playwright.sync_api import expect, sync_playwright

from tests.page.browser import Visitor, find_browser
from tests.released import programs
from tests.released.exchanges import EXCHANGES, SCRIPT, reply_facts
from tests.released.samples import MIN_TOKENS, PROMPT, SAMPLES, restore_model
from tests.support.architectures import CACHE_KINDS
from tests.support.tiny import build_model

_SMALLEST = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 1,
    "num_key_value_heads": 1,
    "head_dim": 16,
    "linear_num_value_heads": 1,
    "tie_word_embeddings": True,
}


def record(bin_folder, scratch):
    os.environ.pop("PYTHONPATH", None)
    os.environ["DS4_CACHE_DIR"] = str(scratch / "cache")
    SAMPLES.mkdir()
    _save("programs", json.loads(_output(bin_folder / "python", "-P", programs.__file__)))

    model = build_model(scratch / "tiny-qwen3", script=SCRIPT).path
    doctor = _output(bin_folder / "ds4", "doctor", "--json", "-m", model, "--kernels", "off")
    _save("doctor", json.loads(doctor) | {"machine": list(json.loads(doctor)["machine"])})
    with _server(bin_folder, model, "--trace", scratch / "trace") as http:
        _save("replies", {exchange: reply_facts(http, exchange) for exchange in EXCHANGES})
        _save("page", _browser_storage(str(http.base_url)))
    lines = map(json.loads, (scratch / "trace").read_text().splitlines())
    _save("trace", next(line for line in lines if line["choices"][0]["output"]["tool_calls"]))

    for kind, architecture in CACHE_KINDS.items():
        built = build_model(scratch / "built", architecture, script=None, config=_SMALLEST).path
        for file in built.iterdir():
            owner = "tokenizer" if file.name == "tokenizer.json" else kind
            (SAMPLES / "models" / owner).mkdir(parents=True, exist_ok=True)
            if file.suffix != ".jinja":
                shutil.copy(file, SAMPLES / "models" / owner)
    for kind in CACHE_KINDS:
        disk = ("--kv-disk-dir", SAMPLES / "checkpoints", "--kv-cache-min-tokens", MIN_TOKENS)
        with _server(bin_folder, restore_model(kind, scratch), *disk) as http:
            body = {"prompt": PROMPT, "max_tokens": 1}
            http.post("/v1/completions", json=body).raise_for_status()


def _browser_storage(url):
    expect.set_options(timeout=60_000)
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=find_browser()).new_page()
        user = Visitor(page)
        page.goto(url)
        page.get_by_label("System prompt").fill("Be brief.")
        page.get_by_label("Temperature").fill("0")
        page.get_by_label("Theme").select_option("dark")
        user.ask("First")
        page.get_by_role("switch").uncheck()
        user.ask("Second")
        user.message.fill("A draft")
        return page.evaluate("({local: {...localStorage}, session: {...sessionStorage}})")


@contextmanager
def _server(bin_folder, model, *flags):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = (bin_folder / "ds4-server", "-m", model, "--port", port, "--kernels", "off", *flags)
    with (
        subprocess.Popen(list(map(str, command)), cwd=model) as server,
        httpx2.Client(base_url=f"http://127.0.0.1:{port}", timeout=300, trust_env=False) as http,
    ):
        try:
            while server.poll() is None:
                try:
                    http.get("/health")
                    break
                except httpx2.TransportError:
                    time.sleep(0.2)
            yield http
        finally:
            server.terminate()


def _output(*command):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout


def _save(name, value):
    (SAMPLES / f"{name}.json").write_text(json.dumps(value, indent=1, ensure_ascii=False) + "\n")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        record(Path(sys.argv[1]).absolute(), Path(folder))
