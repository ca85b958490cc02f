"""Turns the .metal files into kernels that MLX can launch."""

import functools
import hashlib
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import mlx.core as mx

FOLDER = Path(__file__).parent
BODY_MARK = "// ---- kernel body ----\n"
"""Helpers go above this line of a file. MLX writes the signature for what is below it."""

FLOATS = (mx.float16, mx.bfloat16, mx.float32)
SIMD = 32

Kernel = Callable[..., list[mx.array]]


class Library:
    """`build` is `mx.fast.metal_kernel`, or anything else that honours its contract."""

    def __init__(self, build: Callable[..., Any]) -> None:
        self._build = build
        self._kernels: dict[tuple[str, int], Kernel] = {}

    def kernel(
        self,
        name: str,
        inputs: Sequence[str],
        outputs: Sequence[str],
        macros: Mapping[str, str] | None = None,
    ) -> Kernel:
        """The kernel of `name`.metal. It is built once for each number of buffers."""
        buffers = len(inputs) + len(outputs)
        if (name, buffers) not in self._kernels:
            helpers, _, body = _read(name).rpartition(BODY_MARK)
            defines = "".join(f"#define {key} {text}\n" for key, text in (macros or {}).items())
            self._kernels[name, buffers] = self._build(
                name=f"ds4_{name}_{buffers}",
                input_names=list(inputs),
                output_names=list(outputs),
                header=defines + _read("common") + helpers,
                source=body,
            )
        return self._kernels[name, buffers]


def source_hash() -> str:
    """Changes with any kernel or launcher."""
    files = sorted([*FOLDER.glob("[a-z]*.metal"), *FOLDER.glob("[a-z]*.py")])
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()


@functools.lru_cache(maxsize=64)
def integers(*values: int) -> mx.array:
    """Launch parameters, shared by all the layers of a step.

    MLX passes fewer than 8 elements in another address space, which would compile the kernel anew.
    """
    return mx.array([*values, *[0] * (8 - len(values))], mx.int32)


@functools.lru_cache(maxsize=16)
def scalar(value: float) -> mx.array:
    return mx.array(value, mx.float32)


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def _read(name: str) -> str:
    return (FOLDER / f"{name}.metal").read_text(encoding="ascii")
