"""A ds4-server process on a free loopback port, with budgets that the load overflows."""

import asyncio
import os
import re
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path

import httpx2
import psutil

from ds4.model.memory import MB

CONTEXT = 2048
PATIENCE = 120
"""Seconds after which anything that has not ended counts as a hang."""
_MEMORY_MB, _CHECKPOINT_MB, _DISK_MB = 12, 6, 4


class SoakError(Exception):
    pass


class Server:
    def __init__(self, model: Path, folder: Path) -> None:
        self._log, self._disk = folder / "server.log", folder / "checkpoints"
        self._command = [
            *(sys.executable, "-m", "ds4.cli.serve", "--model", str(model)),
            *("--host", "127.0.0.1", "--port", "0", "--ctx", str(CONTEXT)),
            *("--memory-mb", str(_MEMORY_MB), "--checkpoint-mb", str(_CHECKPOINT_MB)),
            *("--kv-disk-dir", str(self._disk), "--kv-disk-space-mb", str(_DISK_MB)),
            *("--kv-cache-min-tokens", "64"),
        ]
        self._process: subprocess.Popen[bytes] | None = None
        self._log_start = 0

    async def start(self) -> str:
        """Returns the URL."""
        with self._log.open("ab") as log:
            self._log_start = log.tell()
            keyless = os.environ | {"DS4_API_KEY": ""}
            self._process = subprocess.Popen(self._command, stdout=log, stderr=log, env=keyless)
        deadline = time.monotonic() + PATIENCE
        while not (found := re.search(r"Serving .* at (http://\S+)\n", self._own_log())):
            if self._process.poll() is not None or time.monotonic() > deadline:
                raise SoakError(f"the server did not start:\n{self._own_log()}")
            await asyncio.sleep(0.1)
        return found[1]

    def kill(self) -> None:
        if self._process:
            self._process.kill()
            self._process.wait()

    def stop(self) -> None:
        assert self._process
        self._process.terminate()
        try:
            code = self._process.wait(PATIENCE)
        except subprocess.TimeoutExpired:
            raise SoakError("the server hung on SIGTERM") from None
        if code:
            raise SoakError(f"the server ended with status {code} on SIGTERM")
        self.check_log()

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

    async def check_health(self, http: httpx2.AsyncClient) -> bool:
        """Returns whether the server is idle."""
        response = await http.get("/health")
        if response.status_code != 200:
            raise SoakError(f"the server is unhealthy: {response.text}")
        health = response.json()
        memory, cache = health["memory"], health["cache"]
        held = memory["weight_bytes"] + memory["live_bytes"] + memory["checkpoint_bytes"]
        if held > _MEMORY_MB * MB or memory["checkpoint_bytes"] > _CHECKPOINT_MB * MB:
            raise SoakError(f"the server is over its memory budget: {response.text}")
        if cache["disk_bytes"] > _DISK_MB * MB:
            raise SoakError(f"the server is over its disk budget: {response.text}")
        busy = (*health["requests"].values(), cache["rebuilds_queued"], memory["live_bytes"])
        return not any(busy)

    def check_files(self) -> None:
        """Once it has stopped. What the killed process left behind counts too."""
        size = sum(file.stat().st_size for file in self._disk.rglob("*") if file.is_file())
        if size > _DISK_MB * MB:
            raise SoakError(f"checkpoints fill {size / MB:.1f} MB of a {_DISK_MB} MB disk budget")

    def _own_log(self) -> str:
        return self._log.read_bytes()[self._log_start :].decode(errors="replace")
