"""The CPU and memory that a server on this machine uses."""

import contextlib
import ctypes
import re
import sys
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import psutil

from ds4.bench.client import Endpoint, lookup

# Positions in macOS's struct rusage_info_v4, read as 64-bit words.
_FOOTPRINT, _PEAK_FOOTPRINT = 9, 30


@dataclass(frozen=True)
class Sample:
    seconds: float
    cpu_percent: float | None
    """Of one core, since the sample before."""
    memory_bytes: int | None
    gpu_bytes: int | None


def listener(endpoint: Endpoint) -> psutil.Process | None:
    if not endpoint.is_local:
        return None
    # One process at a time, as the system-wide table needs root on macOS.
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            for socket in process.net_connections("tcp"):
                if socket.status == psutil.CONN_LISTEN and socket.laddr.port == endpoint.port:
                    return process
    return None


def peak_memory(pid: int) -> int | None:
    """The most that a process has held since it began."""
    if sys.platform == "darwin":
        return _rusage(pid, _PEAK_FOOTPRINT)
    found = re.search(r"VmHWM:\s*(\d+) kB", Path(f"/proc/{pid}/status").read_text())
    return int(found[1]) * 1024 if found else None


@contextlib.contextmanager
def sampling(endpoint: Endpoint, interval: float) -> Iterator[list[Sample]]:
    """Fills the list from another thread for as long as the block runs."""
    samples: list[Sample] = []
    process = listener(endpoint)
    done = threading.Event()

    def watch() -> None:
        # Ollama and others run the model in a child process.
        family = _family(process)
        with endpoint.connect() as http:
            has_gpu = lookup(http, "health", "memory", "gpu_bytes") is not None
            started = then = time.perf_counter()
            before = _usage(family)
            ready.set()
            while not done.wait(interval):
                now, used = time.perf_counter(), _usage(family)
                cpu = 100 * (used[0] - before[0]) / (now - then) if used and before else None
                gpu = lookup(http, "health", "memory", "gpu_bytes") if has_gpu else None
                memory = used[1] if used else None
                samples.append(
                    Sample(now - started, cpu, memory, gpu if isinstance(gpu, int) else None)
                )
                then, before = now, used

    ready = threading.Event()
    thread = threading.Thread(target=watch, name="ds4-bench sampler", daemon=True)
    thread.start()
    ready.wait(10)
    try:
        yield samples
    finally:
        done.set()
        thread.join()


def _family(process: psutil.Process | None) -> list[psutil.Process]:
    try:
        return [process, *process.children(recursive=True)] if process else []
    except psutil.Error:
        return []


def _usage(family: list[psutil.Process]) -> tuple[float, int] | None:
    """CPU seconds so far, and memory now."""
    try:
        seconds = sum(sum(process.cpu_times()[:2]) for process in family)
        memory = sum(_rusage(each.pid, _FOOTPRINT) or each.memory_info().rss for each in family)
    except psutil.Error:
        return None
    return (seconds, memory) if family else None


def _rusage(pid: int, position: int) -> int | None:
    """macOS leaves Metal's buffers out of the resident size, but counts them in the footprint."""
    if sys.platform != "darwin":
        return None
    words = (ctypes.c_uint64 * 64)()
    failed = ctypes.CDLL("/usr/lib/libproc.dylib").proc_pid_rusage(pid, 4, words)
    return None if failed else int(words[position])
