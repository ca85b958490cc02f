"""A ds4-server process on a free loopback port, and the soak's checks of it."""

import asyncio
import os
import re
import signal
import subprocess
import sys
import threading
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import httpx2
import psutil

from ds4.server.http.limits import MAX_HELD_BYTES

CONTEXT = 2048
HANG_SECONDS = 120
"""Anything that has not ended by then counts as a hang."""
STEP_TIMEOUT_SECONDS = 5
MB = 2**20
MEMORY_MB, _CHECKPOINT_MB, _DISK_MB = 12, 6, 4


class SoakError(Exception):
    pass


class ServerProcess:
    """It can be started again once it has ended."""

    def __init__(self, flags: Sequence[str], log: Path) -> None:
        self._command = [sys.executable, "-m", "ds4.cli.serve", *flags]
        self._command += ["--host", "127.0.0.1", "--port", "0"]
        self._log, self._log_start = log, 0
        self._process: subprocess.Popen[bytes] | None = None
        self.peak_resident_bytes = 0
        """The most that any start has had since it began to serve, sampled every 20 ms."""

    async def start(self) -> str:
        """Returns the URL."""
        with self._log.open("ab") as log:
            self._log_start = log.tell()
            keyless = os.environ | {"DS4_API_KEY": "", "DS4_CONFIG": os.devnull}
            self._process = subprocess.Popen(self._command, stdout=log, stderr=log, env=keyless)
        deadline = time.monotonic() + HANG_SECONDS
        while not (found := re.search(r"Serving .* at (http://\S+)\n", self._own_log())):
            if self._process.poll() is not None or time.monotonic() > deadline:
                raise SoakError(f"the server did not start:\n{self._own_log()}")
            await asyncio.sleep(0.1)
        watched = psutil.Process(self._process.pid)
        threading.Thread(target=self._sample_memory, args=(watched,), daemon=True).start()
        return found[1]

    def kill(self) -> None:
        if self._process:
            self._process.kill()
            self._process.wait()

    def stop(self, by: signal.Signals) -> None:
        """Raises SoakError unless the server exits cleanly."""
        assert self._process
        self._process.send_signal(by)
        try:
            code = self._process.wait(HANG_SECONDS)
        except subprocess.TimeoutExpired:
            raise SoakError(f"the server hung on {by.name}") from None
        if code:
            raise SoakError(f"the server ended with status {code} on {by.name}")
        self.check_log()

    async def suspend(self, seconds: float) -> None:
        assert self._process
        self._process.send_signal(signal.SIGSTOP)
        try:
            await asyncio.sleep(seconds)
        finally:
            self._process.send_signal(signal.SIGCONT)

    def resident_bytes(self) -> int:
        assert self._process
        return psutil.Process(self._process.pid).memory_info().rss

    def cache_hits(self) -> Counter[str]:
        """Requests since the last start, by where their cached tokens came from."""
        return Counter(re.findall(r"cached \((\w+)\)", self._own_log()))

    def check_log(self) -> None:
        _, found, rest = self._own_log().partition("Traceback")
        if found:
            raise SoakError(f"the server logged an exception:\n{found}{rest[:4000]}")

    def _sample_memory(self, process: psutil.Process) -> None:
        with suppress(psutil.Error):
            while process.is_running():
                self.peak_resident_bytes = max(self.peak_resident_bytes, process.memory_info().rss)
                time.sleep(0.02)

    def _own_log(self) -> str:
        return self._log.read_bytes()[self._log_start :].decode(errors="replace")


class Server(ServerProcess):
    """Has budgets that the soak's load overflows."""

    def __init__(self, model: Path, folder: Path) -> None:
        self._disk = folder / "checkpoints"
        flags = (
            *("--model", str(model), "--ctx", str(CONTEXT)),
            *("--memory-mb", str(MEMORY_MB), "--checkpoint-mb", str(_CHECKPOINT_MB)),
            *("--kv-disk-dir", str(self._disk), "--kv-disk-space-mb", str(_DISK_MB)),
            *("--kv-cache-min-tokens", "64", "--step-timeout", str(STEP_TIMEOUT_SECONDS)),
        )
        super().__init__(flags, folder / "server.log")

    async def check_health(self, http: httpx2.AsyncClient) -> bool:
        """Returns whether the server is idle."""
        response = await http.get("/health")
        if response.status_code != 200:
            raise SoakError(f"the server is unhealthy: {response.text}")
        health = response.json()
        memory, cache = health["memory"], health["cache"]
        held = memory["weight_bytes"] + memory["live_bytes"] + memory["checkpoint_bytes"]
        if held > MEMORY_MB * MB or memory["checkpoint_bytes"] > _CHECKPOINT_MB * MB:
            raise SoakError(f"the server is over its memory budget: {response.text}")
        if cache["disk_bytes"] > _DISK_MB * MB:
            raise SoakError(f"the server is over its disk budget: {response.text}")
        if health["intake"]["held_bytes"] > MAX_HELD_BYTES:
            raise SoakError(f"open requests hold more than their limit: {response.text}")
        requests = (*health["requests"].values(), *health["intake"].values())
        return not any((*requests, cache["rebuilds_queued"], memory["live_bytes"]))

    def check_files(self) -> None:
        """Once it has stopped. What the killed process left behind counts too."""
        size = sum(file.stat().st_size for file in self._disk.rglob("*") if file.is_file())
        if size > _DISK_MB * MB:
            raise SoakError(f"checkpoints fill {size / MB:.1f} MB of a {_DISK_MB} MB disk budget")
