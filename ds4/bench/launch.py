"""Runs a server on a free loopback port for the length of a block."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from ds4.bench.client.endpoint import Endpoint, lookup
from ds4.bench.errors import BenchError

_HOST = "127.0.0.1"
PEER_READY = "health"
"""mlx_lm.server's list of models fails on a machine that has no hub cache."""


@dataclass(frozen=True)
class Launched:
    endpoint: Endpoint
    pid: int


def interrupt(number: int, frame: object) -> None:
    """A signal handler that acts as Ctrl-C, so that launched servers are stopped too."""
    # `timeout` sends the signal twice, and the second would cut the clean-up short.
    signal.signal(number, lambda *_: None)
    raise KeyboardInterrupt


def ds4_command(flags: Sequence[str]) -> list[str]:
    return [sys.executable, "-m", "ds4.cli.serve", "--kv-disk-space-mb", "0", *flags]


def mlx_lm_command(model: Path) -> list[str]:
    return [sys.executable, "-m", "mlx_lm", "server", "--model", str(model)]


def clean_environment() -> dict[str, str]:
    """The user's key would shut the client out, and their config would skew the figures."""
    return os.environ | {"DS4_API_KEY": "", "DS4_CONFIG": os.devnull}


@contextlib.contextmanager
def launch(command: Sequence[str], log: Path, ready: str = "v1/models") -> Iterator[Launched]:
    """The command must take --host and --port.

    Waits until the route `ready` answers, for as long as a download may take.
    """
    with socket.create_server((_HOST, 0)) as probe:
        port = probe.getsockname()[1]
    endpoint = Endpoint.parse(f"{_HOST}:{port}")
    with log.open("wb") as output:
        process = subprocess.Popen(
            [*command, "--host", _HOST, "--port", str(port)],
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=subprocess.STDOUT,
            env=clean_environment(),
        )
    try:
        with endpoint.connect() as http:
            while lookup(http, ready) is None:
                if process.poll() is not None:
                    last = log.read_text(errors="replace").strip().rpartition("\n")[2]
                    raise BenchError(f"the server did not start, and {log} ends: {last}")
                time.sleep(0.1)
        yield Launched(endpoint, process.pid)
    finally:
        process.terminate()
        try:
            process.wait(10)
        except subprocess.TimeoutExpired:
            process.kill()
            process.wait()
