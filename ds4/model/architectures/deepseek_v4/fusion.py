"""Runs a chain of elementwise ops as one GPU kernel."""

from collections.abc import Callable
from typing import ParamSpec

import mlx.core as mx

Arguments = ParamSpec("Arguments")


def fused(function: Callable[Arguments, mx.array]) -> Callable[Arguments, mx.array]:
    # For a CPU, MLX would run the C++ compiler for each new layout of the inputs, mid-reply.
    return mx.compile(function, shapeless=True) if mx.metal.is_available() else function
