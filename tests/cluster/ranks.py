"""Starts ranks on 127.0.0.1, by hand or with mlx.launch."""

import json
import os
import re
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil

PATIENCE = 240
ROOT = Path(__file__).parents[2]


def program(module):
    """Python's arguments to run it without torch, which transformers would take seconds over."""
    return "-c", f"import sys; sys.modules['torch'] = None; from {module} import main; main()"


SERVER = (*program("ds4.cli.serve"), "--port", "0", "--threads", "1")


class Process:
    def __init__(self, arguments, log: Path, environment=None):
        self._log = log
        with log.open("w") as output:
            self.popen = subprocess.Popen(
                [sys.executable, *map(str, arguments)],
                cwd=ROOT,
                env=os.environ | (environment or {}),
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=output,
            )

    @property
    def output(self):
        return self._log.read_text()

    def url(self):
        deadline = time.monotonic() + PATIENCE
        while not (found := re.search(r"Serving .* at (http://\S+)\n", self.output)):
            assert self.popen.poll() is None, self.output
            assert time.monotonic() < deadline, self.output
            time.sleep(0.05)
        return found[1]

    def wait(self):
        return self.popen.wait(PATIENCE)

    def close(self):
        if self.popen.poll() is None:
            for child in psutil.Process(self.popen.pid).children(recursive=True):
                with suppress(psutil.NoSuchProcess):
                    child.kill()
            self.popen.kill()
        self.popen.communicate()


@contextmanager
def by_hand(folder: Path, *arguments, size=2):
    """No launcher ends these ranks when one of them dies, so they must see to it themselves."""
    first = free_ports(size)
    hosts = folder / "hosts.json"
    hosts.write_text(json.dumps([[f"127.0.0.1:{first + rank}"] for rank in range(size)]))
    with ExitStack() as stack:
        ranks = []
        for rank in range(size):
            environment = {"MLX_RANK": str(rank), "MLX_HOSTFILE": str(hosts)}
            ranks.append(Process(arguments, folder / f"rank-{rank}.log", environment))
            stack.callback(ranks[-1].close)
        yield ranks


@contextmanager
def launched(folder: Path, *arguments):
    launcher = Path(sys.executable).with_name("mlx.launch")
    options = ["--hosts", "127.0.0.1", "-n", 2, "--starting-port", free_ports(2)]
    command = [launcher, *options, "--", sys.executable, *arguments]
    process = Process(command, folder / "launch.log")
    try:
        # The launcher spins for as long as a rank's input pipe has room.
        process.popen.stdin.write(bytes(1 << 17))
        yield process
    finally:
        process.close()


def free_ports(count):
    """The first of that many in a row, below those that the system hands to clients."""
    for first in range(20000 + os.getpid() % 1000 * 10, 32000, count):
        with ExitStack() as stack, suppress(OSError):
            for port in range(first, first + count):
                stack.enter_context(socket.socket()).bind(("127.0.0.1", port))
            return first
    raise OSError("no free ports")
