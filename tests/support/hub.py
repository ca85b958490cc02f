"""A stand-in for the Hugging Face hub on loopback, with one repository."""

import hashlib
import json
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

from huggingface_hub import constants

COMMIT = "1" * 40


class Hub(ThreadingHTTPServer):
    def __init__(self, name: str, folder: Path) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.name = name
        self.folder = folder
        self.gated = False
        self.revisions = {"main": COMMIT}
        """Each one serves what `folder` holds at the time."""
        self.offsets: list[int] = []
        """Where each download that was resumed began."""
        self.requests: list[str] = []
        self.downloads: list[str] = []


@contextmanager
def serving_hub(name, folder, cache, monkeypatch):
    """The hub client talks only to this server, which offers `folder`, and uses `cache`."""
    monkeypatch.setenv("DS4_SHARED_MODELS", "hub")
    with Hub(name, folder) as server:
        files = server.url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "ENDPOINT", server.url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", files)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(cache))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        hub.requests.append(path)
        if path.startswith(f"/api/models/{hub.name}/tree/"):
            files = [file for file in hub.folder.rglob("*") if file.is_file()]
            self._send(200, json.dumps([self._entry(file) for file in files]).encode())
        elif path.startswith(f"/api/models/{hub.name}"):
            if commit := hub.revisions.get(path.partition("/revision/")[2] or "main"):
                self._send(200, json.dumps({"id": hub.name, "sha": commit}).encode())
            else:
                self._send(404, b"", {"X-Error-Code": "RevisionNotFound"})
        elif not path.startswith(f"/{hub.name}/resolve/"):
            self._send(404, b"", {"X-Error-Code": "RepoNotFound"})
        elif hub.gated:
            self._send(403, b"", {"X-Error-Code": "GatedRepo"})
        else:
            commit, _, name = path.partition("/resolve/")[2].partition("/")
            body = (hub.folder / name).read_bytes()
            headers = {"X-Repo-Commit": commit, "ETag": _digest(body, name)}
            if wanted := self.headers["Range"]:
                first, last = wanted.removeprefix("bytes=").split("-")
                if not last:
                    hub.offsets.append(int(first))
                self._send(206, body[int(first) : int(last or len(body)) + 1], headers)
                return
            if self.command == "GET":
                hub.downloads.append(name)
            self._send(200, body, headers)

    def do_HEAD(self):
        self.do_GET()

    def log_message(self, *arguments):
        pass

    def _entry(self, file):
        body = file.read_bytes()
        path = str(file.relative_to(self.server.folder))
        return {"type": "file", "path": path, "size": len(body), "oid": _digest(body, path)}

    def _send(self, status, body, headers=None):
        self.send_response(status)
        for name, value in {"Content-Length": str(len(body)), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            with suppress(ConnectionError):
                self.wfile.write(body)


def _digest(body, name):
    """The hub names large files by their SHA-256, and the others by a SHA-1."""
    return hashlib.new("sha256" if name.endswith(".safetensors") else "sha1", body).hexdigest()
