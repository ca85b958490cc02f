"""A stand-in for the Hugging Face hub on loopback, with one repository."""

import hashlib
import json
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

COMMIT = "1" * 40


class Hub(ThreadingHTTPServer):
    def __init__(self, name: str, folder: Path) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.name = name
        self.folder = folder
        self.gated = False
        self.requests: list[str] = []
        self.downloads: list[str] = []


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        hub.requests.append(path)
        if path.startswith(f"/api/models/{hub.name}/tree/"):
            files = [file for file in hub.folder.rglob("*") if file.is_file()]
            self._send(200, json.dumps([self._entry(file) for file in files]).encode())
        elif path.startswith(f"/api/models/{hub.name}"):
            self._send(200, json.dumps({"id": hub.name, "sha": COMMIT}).encode())
        elif not path.startswith(f"/{hub.name}/resolve/"):
            self._send(404, b"", {"X-Error-Code": "RepoNotFound"})
        elif hub.gated:
            self._send(403, b"", {"X-Error-Code": "GatedRepo"})
        else:
            name = path.partition(f"/{COMMIT}/")[2]
            body = (hub.folder / name).read_bytes()
            if wanted := self.headers["Range"]:
                first, last = map(int, wanted.removeprefix("bytes=").split("-"))
                body = body[first : last + 1]
            elif self.command == "GET":
                hub.downloads.append(name)
            self._send(200, body, {"X-Repo-Commit": COMMIT, "ETag": _digest(body)})

    def do_HEAD(self):
        self.do_GET()

    def log_message(self, *arguments):
        pass

    def _entry(self, file):
        body = file.read_bytes()
        path = str(file.relative_to(self.server.folder))
        return {"type": "file", "path": path, "size": len(body), "oid": _digest(body)}

    def _send(self, status, body, headers=None):
        self.send_response(status)
        for name, value in {"Content-Length": str(len(body)), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)


def _digest(body):
    return hashlib.sha1(body).hexdigest()
