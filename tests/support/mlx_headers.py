"""Precompiles the header that MLX includes in each kernel that `mx.compile` builds for a CPU.

The suite needs over a hundred such kernels, and g++ spends most of its time on that header.
"""

import os
import shutil
import subprocess
import sys
from importlib.metadata import distribution
from pathlib import Path

_HEADER = "mlx/backend/cpu/compiled_preamble.h"
# g++ ignores a precompiled header that was built with other flags than MLX's.
_COMMAND = ("g++", "-std=c++17", "-O3", "-fPIC", "-w", "-x", "c++-header")


def use_precompiled_header(parent: Path) -> None:
    """Has MLX keep its kernels under `parent`, where g++ finds the header beside their sources."""
    if sys.platform != "linux" or not shutil.which("g++"):
        return
    mlx = distribution("mlx")
    folder, include = parent / f"mlx-{mlx.version}", Path(mlx.locate_file("mlx/include"))
    os.environ["MLX_CPU_CACHE_DIR"] = str(folder)
    built = folder / f"{_HEADER}.gch"
    if not built.exists():
        built.parent.mkdir(parents=True, exist_ok=True)
        partial = built.with_suffix(".partial")
        subprocess.run([*_COMMAND, f"-I{include}", include / _HEADER, "-o", partial], check=True)
        partial.rename(built)
