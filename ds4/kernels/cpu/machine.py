"""What this CPU can run."""

import math
import os
from dataclasses import dataclass
from pathlib import Path

import psutil


@dataclass(frozen=True)
class InstructionSet:
    name: str
    label: str
    features: tuple[str, ...]
    """As /proc/cpuinfo spells them."""

    @property
    def compiler_flags(self) -> list[str]:
        return ["-m" + feature.replace("_", "") for feature in self.features]


AVX2 = InstructionSet("avx2", "AVX2", ("avx2", "fma", "f16c"))
AVX512 = InstructionSet(
    "avx512",
    "AVX-512 VNNI",
    (*AVX2.features, "avx512f", "avx512bw", "avx512dq", "avx512vl", "avx512_vnni"),
)


def instruction_sets(cpuinfo: Path = Path("/proc/cpuinfo")) -> list[InstructionSet]:
    """Those that this CPU and its operating system support, fastest first."""
    try:
        lines = cpuinfo.read_text().splitlines()
    except OSError:
        return []
    features = set(next((line for line in lines if line.startswith("flags")), "").split())
    return [isa for isa in (AVX512, AVX2) if features.issuperset(isa.features)]


def usable_cores(cpu_limit: Path = Path("/sys/fs/cgroup/cpu.max")) -> int:
    """Physical cores, within this process's affinity and its container's quota."""
    logical = os.cpu_count() or 1
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else logical
    cores = min(allowed, psutil.cpu_count(logical=False) or logical)
    try:
        quota, period = map(int, cpu_limit.read_text().split())
    except (OSError, ValueError):
        return cores
    return min(cores, math.ceil(quota / period))
