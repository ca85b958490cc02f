"""What a laptop asks of the engine: it sleeps when idle, and runs short of memory."""

import ctypes
import logging
import os
import shutil
import subprocess
import sys
from enum import IntEnum

import psutil

log = logging.getLogger(__name__)

_WARNING_FREE_SHARE = 0.08
_CRITICAL_FREE_SHARE = 0.03


class MemoryPressure(IntEnum):
    """The values are those that macOS reports."""

    NORMAL = 1
    WARNING = 2
    CRITICAL = 4


def memory_pressure() -> MemoryPressure:
    if sys.platform == "darwin":
        # macOS compresses memory long before little is free, so only its own verdict tells.
        level, size = ctypes.c_int(1), ctypes.c_size_t(ctypes.sizeof(ctypes.c_int))
        name = b"kern.memorystatus_vm_pressure_level"
        ctypes.CDLL(None).sysctlbyname(
            name, ctypes.byref(level), ctypes.byref(size), None, ctypes.c_size_t(0)
        )
        return max(each for each in MemoryPressure if each <= max(level.value, 1))
    memory = psutil.virtual_memory()
    if memory.available < _CRITICAL_FREE_SHARE * memory.total:
        return MemoryPressure.CRITICAL
    is_low = memory.available < _WARNING_FREE_SHARE * memory.total
    return MemoryPressure.WARNING if is_low else MemoryPressure.NORMAL


class SleepBlocker:
    """Holds off idle sleep with macOS's `caffeinate`. Where that is missing, it does nothing."""

    def __init__(self) -> None:
        self._program = shutil.which("caffeinate")
        self._process: subprocess.Popen[bytes] | None = None

    def set(self, blocked: bool) -> None:
        if blocked and self._program and self._process is None:
            # With -w it also ends if this process is killed.
            command = [self._program, "-i", "-w", str(os.getpid())]
            try:
                self._process = subprocess.Popen(command, stdin=subprocess.DEVNULL)
            except OSError as error:
                log.warning("Cannot run %s, so this Mac may sleep: %s", self._program, error)
                self._program = None
        elif not blocked and self._process is not None:
            self._process.terminate()
            self._process.wait()
            self._process = None
