"""The address that a server leaves in the cache folder, and requests to that very process.

A port that a server once had may now be a stranger's. Nothing is sent on a connection until the
process that left the address is seen to hold its other end.
"""

import http.client
import json
import logging
import os
import socket
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import psutil

from ds4.errors import Ds4Error
from ds4.paths import cache_folder

log = logging.getLogger(__name__)

VERSION = 1
_PATIENCE_SECONDS = 10.0
_WILDCARDS = {"0.0.0.0": "127.0.0.1", "::": "::1"}


class ServerError(Ds4Error):
    """The server is gone, or has refused a request."""


@contextmanager
def announced(sock: socket.socket) -> Iterator[None]:
    """Leaves the address of this process's listening socket for the length of the block."""
    host, port = sock.getsockname()[:2]
    pid = os.getpid()
    file = _folder() / f"{pid}.json"
    record = {"version": VERSION, "pid": pid, "host": _WILDCARDS.get(host, host), "port": port}
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        for other in file.parent.glob("*.json"):
            if other.stem.isdecimal() and not psutil.pid_exists(int(other.stem)):
                other.unlink(missing_ok=True)
        file.write_text(json.dumps(record | {"started": _start_time(psutil.Process())}))
    except OSError as error:
        log.warning("`ds4` will not find this server: cannot write %s: %s", file, error.strerror)
    try:
        yield
    finally:
        with suppress(OSError):
            file.unlink()


def running_servers(key: str | None) -> list["RunningServer"]:
    """The newest first. A file that is stale, damaged or of another version is ignored."""
    found = []
    for file in _folder().glob("*.json"):
        with suppress(OSError, ValueError, KeyError, TypeError, OverflowError, psutil.Error):
            record = json.loads(file.read_bytes())
            process = psutil.Process(record["pid"])
            if (
                record["version"] == VERSION
                and abs(_start_time(process) - record["started"]) < 1
                and process.uids().real == os.getuid()
            ):
                server = RunningServer(process, str(record["host"]), record["port"], key)
                found += [server] if server.is_listening() else []
    return sorted(found, key=lambda server: -server.process.create_time())


def _folder() -> Path:
    return cache_folder() / "servers"


def _start_time(process: psutil.Process) -> float:
    """Tells a process from a later one with the same id, even if the clock has been set."""
    return process.create_time() - (psutil.boot_time() if psutil.LINUX else 0)


@dataclass(frozen=True)
class RunningServer:
    process: psutil.Process
    host: str
    port: int
    key: str | None = field(repr=False)

    @property
    def url(self) -> str:
        return f"http://{f'[{self.host}]' if ':' in self.host else self.host}:{self.port}"

    def is_listening(self) -> bool:
        return any(
            end.status == psutil.CONN_LISTEN
            and (_WILDCARDS.get(end.laddr.ip, end.laddr.ip), end.laddr.port)
            == (self.host, self.port)
            for end in self._sockets()
        )

    def get(self, path: str) -> Any:
        with closing(self.connect()) as connection, self.explained():
            return json.load(self.send(connection, path))

    def connect(self) -> http.client.HTTPConnection:
        """A connection whose other end the server's process holds."""
        connection = http.client.HTTPConnection(self.host, self.port, timeout=_PATIENCE_SECONDS)
        # Reconnecting would skip the check.
        connection.auto_open = 0
        deadline = time.monotonic() + _PATIENCE_SECONDS
        with suppress(OSError):
            if self.is_listening():
                connection.connect()
            while connection.sock and time.monotonic() < deadline and self.is_listening():
                ends = connection.sock.getpeername()[1], connection.sock.getsockname()[1]
                if any(e.raddr and (e.laddr.port, e.raddr.port) == ends for e in self._sockets()):
                    return connection
                time.sleep(0.005)
        connection.close()
        raise ServerError(f"the server at {self.url} does not answer")

    def send(
        self, connection: http.client.HTTPConnection, path: str, body: object = None
    ) -> http.client.HTTPResponse:
        """A GET, or a POST if there is a body. Raises ServerError unless the status is 200."""
        headers = {"Content-Type": "application/json"}
        headers |= {"Authorization": f"Bearer {self.key}"} if self.key else {}
        data = None if body is None else json.dumps(body)
        connection.request("GET" if body is None else "POST", path, data, headers)
        response = connection.getresponse()
        if response.status == 401:
            raise ServerError(f"the server at {self.url} needs its key: set DS4_API_KEY")
        if response.status != 200:
            error = json.load(response)["error"]
            raise ServerError(error["message"] if isinstance(error, dict) else error)
        return response

    @contextmanager
    def explained(self) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError, KeyError, http.client.HTTPException) as error:
            raise ServerError(f"lost the server at {self.url} ({error})") from error

    def _sockets(self) -> list[Any]:
        with suppress(psutil.Error):
            if self.process.is_running():
                return self.process.net_connections("tcp")
        return []
