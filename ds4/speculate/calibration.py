"""Measures what k tokens in one pass cost on this machine."""

import time

import mlx.core as mx

from ds4.model.forward.runner import Runner
from ds4.model.forward.span import Span
from ds4.speculate.gate import Curve

_ROWS = (1, 2, 4, 8, 16, 32)
_PATIENCE = 1.5
"""Seconds. A slow machine measures fewer sizes, and the rest is extrapolated."""


def measure_curve(runner: Runner, most_draft: int) -> Curve:
    started = time.perf_counter()
    curve: list[tuple[int, float]] = []
    for rows in _ROWS:
        if len(curve) >= 2 and (time.perf_counter() - started > _PATIENCE or rows > most_draft + 1):
            break
        # The first pass at a size may compile kernels.
        seconds = min(_time_pass(runner, rows) for _ in range(2))
        curve.append((rows, max(seconds, curve[-1][1] * 1.01) if curve else seconds))
    return curve


def _time_pass(runner: Runner, rows: int) -> float:
    # Distinct tokens, because a mixture of experts reads more weights for them.
    tokens = [(7 + 13 * row) % runner.vocabulary for row in range(rows)]
    step = runner.forward([Span(runner.new_cache(), tokens, rows, range(1, rows))])
    # Only the device is timed. The gate counts the host's time apart, from real steps.
    started = time.perf_counter()
    mx.eval(step.logits, step.state)
    return time.perf_counter() - started
