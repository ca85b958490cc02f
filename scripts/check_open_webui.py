"""Have Open WebUI list the models, chat and search a document, against a real server.

    uv venv --python 3.11 WEBUI
    uv pip install --python WEBUI --torch-backend cpu open-webui
    uv run python -m scripts.check_open_webui WEBUI [--api openai]

Its own HTTP API is driven, as its page would drive it. Linux only: all runs in a network namespace
that has only loopback, with a scratch home, and with telemetry and its own downloads off.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import httpx2

from ds4.model.source.find import CPU_DEFAULT, find_model
from scripts.check_swaps import server_process
from scripts.isolation import restart_on_loopback_only

CHAT = CPU_DEFAULT
EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
PORT = "8080"
"""It is free, since the namespace is new."""
QUESTION = "What is the name of the lighthouse keeper's cat?"
PASSAGES = (
    "The ferry leaves the harbour at nine, and returns before the evening tide.",
    "The keeper of the lighthouse has a grey cat, whose name is Barnacle.",
    "Potatoes and barley are the only crops that grow in the island's thin soil.",
    "The school has eleven pupils, who are taught together in a single room.",
)
_OFFLINE = {
    "ANONYMIZED_TELEMETRY": "false",
    "DO_NOT_TRACK": "1",
    "ENABLE_VERSION_UPDATE_CHECK": "false",
    "HF_HUB_OFFLINE": "1",
    "OFFLINE_MODE": "true",
    "SCARF_NO_ANALYTICS": "true",
}


def configuration(url: str, api: str) -> dict[str, str]:
    return {
        "ENABLE_OLLAMA_API": str(api == "ollama"),
        "OLLAMA_BASE_URL": url,
        "ENABLE_OPENAI_API": str(api == "openai"),
        "OPENAI_API_BASE_URL": f"{url}/v1",
        "OPENAI_API_KEY": "unused",
        "RAG_EMBEDDING_ENGINE": api,
        "RAG_OLLAMA_BASE_URL": url,
        # Left out, it is OpenAI's own service, whatever OPENAI_API_BASE_URL says.
        "RAG_OPENAI_API_BASE_URL": f"{url}/v1",
        "RAG_OPENAI_API_KEY": "unused",
        "RAG_EMBEDDING_MODEL": EMBEDDER,
        "ENABLE_RAG_HYBRID_SEARCH": "true",
        "RAG_RERANKING_ENGINE": "external",
        "RAG_RERANKING_MODEL": RERANKER,
        "RAG_EXTERNAL_RERANKER_URL": f"{url}/v1/rerank",
        "RAG_TOP_K_RERANKER": "1",
        "RAG_TEMPLATE": "{{CONTEXT}}\n\nAnswer from the text above.",
        "ENABLE_RETRIEVAL_QUERY_GENERATION": "false",
        "CHUNK_SIZE": "100",
        "CHUNK_OVERLAP": "0",
        "WEBUI_AUTH": "false",
    }


@contextmanager
def open_webui(program: Path, home: Path, settings: dict[str, str]) -> Iterator[httpx2.Client]:
    """Yields a client that has signed in."""
    log = home / "open-webui.log"
    environment = {"HOME": str(home), "PATH": os.environ["PATH"], "DATA_DIR": str(home)}
    with (
        log.open("wb") as file,
        httpx2.Client(base_url=f"http://127.0.0.1:{PORT}", timeout=300, trust_env=False) as http,
        subprocess.Popen(
            [program, "serve", "--host", "127.0.0.1", "--port", PORT],
            cwd=home,
            env=environment | _OFFLINE | settings,
            stdout=file,
            stderr=file,
        ) as process,
    ):
        try:
            while "authorization" not in http.headers and process.poll() is None:
                time.sleep(1)
                with suppress(httpx2.ConnectError):
                    user = post(http, "/api/v1/auths/signin", json={"email": "", "password": ""})
                    http.headers["authorization"] = f"Bearer {user['token']}"
            yield http
        except Exception:
            print(log.read_text()[-6000:])
            raise
        finally:
            process.terminate()


def post(http: httpx2.Client, path: str, **content: Any) -> Any:
    return http.post(path, **content).raise_for_status().json()


def chat(http: httpx2.Client, text: str, **fields: object) -> str:
    messages = [{"role": "user", "content": text}]
    body = {"model": CHAT, "messages": messages, "params": {"max_tokens": 24, "temperature": 0}}
    response = http.post("/api/chat/completions", json=body | fields | {"stream": True})
    lines = response.raise_for_status().text.splitlines()
    frames = [json.loads(line[6:]) for line in lines if line.startswith("data: {")]
    deltas = (choice["delta"] for frame in frames for choice in frame.get("choices", ()))
    return "".join(delta.get("content") or "" for delta in deltas)


def check(http: httpx2.Client) -> dict[str, tuple[bool, object]]:
    """For each step, whether it passed and what it gave."""
    names = [model["id"] for model in http.get("/api/models").raise_for_status().json()["data"]]
    capital = chat(http, "What is the capital of France?")
    document = {"file": ("island.txt", "\n\n".join(PASSAGES), "text/plain")}
    file = post(http, "/api/v1/files/?process_in_background=false", files=document)
    query = {"collection_name": f"file-{file['id']}", "query": QUESTION, "k": 3}
    found = {
        hybrid: post(http, "/api/v1/retrieval/query/doc", json=query | {"hybrid": hybrid})
        for hybrid in (False, True)
    }
    nearest, reranked = (result["documents"][0] for result in found.values())
    answer = chat(http, QUESTION, files=[{"type": "file", "id": file["id"]}])
    return {
        "list": ({CHAT, EMBEDDER} <= set(names), names),
        "chat": ("Paris" in capital, capital),
        "search": (nearest[0] == PASSAGES[1] and len(nearest) == 3, nearest),
        "rerank": (reranked == [PASSAGES[1]], reranked),
        "answer from the document": ("Barnacle" in answer, answer),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("environment", type=Path, help="the venv that holds Open WebUI")
    parser.add_argument("--api", choices=("ollama", "openai"), default="ollama")
    parser.add_argument("--threads", default=str(os.cpu_count()))
    arguments = parser.parse_args()
    program = (arguments.environment / "bin/open-webui").absolute()
    if not program.exists():
        parser.error(f"Open WebUI is not installed in {arguments.environment}")
    for name in (CHAT, EMBEDDER, RERANKER):
        find_model(name, False)
    restart_on_loopback_only()

    flags = ["-m", CHAT, "--memory-mb", "2000", "--threads", arguments.threads]
    with (
        tempfile.TemporaryDirectory() as scratch,
        server_process(Path(scratch), *flags) as (url, _, _),
        open_webui(program, Path(scratch), configuration(url, arguments.api)) as http,
    ):
        results = check(http)
        loaded = list(httpx2.get(f"{url}/health", trust_env=False).json()["models"])
        results["ds4 ran all three models"] = set(loaded) == {CHAT, EMBEDDER, RERANKER}, loaded
    for step, (passed, result) in results.items():
        print(f"{step}: {'passed' if passed else 'FAILED'}: {result!r}")
    sys.exit(not all(passed for passed, _ in results.values()))


if __name__ == "__main__":
    main()
