"""The CPU and memory that a server on this machine uses."""

import contextlib
import ctypes
import re
import sys
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import psutil

from ds4.bench.client.endpoint import Endpoint, lookup

# Positions in macOS's struct rusage_info_v4, read as 64-bit words.
_FOOTPRINT, _PEAK_FOOTPRINT = 9, 30
_GPU_BYTES = ("health", "memory", "gpu_bytes")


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
    # Each process is asked in turn, because the system-wide table needs root on macOS.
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
    """Yields a list, to which another thread adds a sample each `interval` seconds of the block."""
    samples: list[Sample] = []
    family, done = _family(listener(endpoint)), threading.Event()

    def watch() -> None:
        while not done.wait(interval):
            gpu = lookup(http, *_GPU_BYTES) if has_gpu else None
            seconds = time.perf_counter() - started
            cpu, memory = _usage(family)
            samples.append(Sample(seconds, cpu, memory, gpu if isinstance(gpu, int) else None))

    with endpoint.connect() as http, ThreadPoolExecutor() as pool:
        has_gpu = lookup(http, *_GPU_BYTES) is not None
        _usage(family)  # psutil measures CPU use from one call to the next.
        started = time.perf_counter()
        pool.submit(watch)
        try:
            yield samples
        finally:
            done.set()


def _family(process: psutil.Process | None) -> list[psutil.Process]:
    """The process and its children, since Ollama and others run the model in a child."""
    try:
        return [process, *process.children(recursive=True)] if process else []
    except psutil.Error:
        return []


def _usage(family: list[psutil.Process]) -> tuple[float, int] | tuple[None, None]:
    """CPU use in percent of a core, and memory in bytes."""
    try:
        percent = sum(process.cpu_percent() for process in family)
        memory = sum(_rusage(each.pid, _FOOTPRINT) or each.memory_info().rss for each in family)
    except psutil.Error:
        return None, None
    return (percent, memory) if family else (None, None)


def _rusage(pid: int, position: int) -> int | None:
    """macOS leaves Metal's buffers out of the resident size, but counts them in the footprint."""
    if sys.platform != "darwin":
        return None
    words = (ctypes.c_uint64 * 64)()
    failed = ctypes.CDLL("/usr/lib/libproc.dylib").proc_pid_rusage(pid, 4, words)
    return None if failed else int(words[position])
