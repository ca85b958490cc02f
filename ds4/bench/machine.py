"""The hardware and versions that a figure belongs to."""

import contextlib
import platform
import re
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import psutil

from ds4.bench.figures import show


def describe() -> dict[str, str]:
    mac = platform.mac_ver()[0]
    facts = {
        "processor": _processor(),
        "cores": str(psutil.cpu_count()),
        "memory": show(psutil.virtual_memory().total, "bytes"),
        "system": f"macOS {mac}" if mac else f"{platform.system()} {platform.release()}",
        "load at start": f"{psutil.getloadavg()[0]:.2f}",
        "python": platform.python_version(),
    }
    for package in ("ds4", "mlx", "mlx-lm"):
        with contextlib.suppress(metadata.PackageNotFoundError):
            facts[package] = metadata.version(package)
    return facts


def _processor() -> str:
    with contextlib.suppress(OSError, subprocess.CalledProcessError):
        if sys.platform == "darwin":
            command = ["/usr/sbin/sysctl", "-n", "machdep.cpu.brand_string"]
            return subprocess.check_output(command, text=True).strip()
        if found := re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text()):
            return found[1]
    return platform.machine()
