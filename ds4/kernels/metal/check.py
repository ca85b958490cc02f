"""Judges a kernel against its reference op: first whether it is right, then its speed."""

from collections.abc import Callable
from dataclasses import replace

import mlx.core as mx

from ds4.kernels.metal.case import Case, Run
from ds4.kernels.ops import Ops
from ds4.kernels.verdict import Verdict

Clock = Callable[[], float]

_ROUNDS = 7
_LEAST_RATIO = 1.03
"""A smaller win may be noise."""
_LONGEST_DETAIL = 2000


def judge(case: Case, candidate: Ops, clock: Clock, ratio: float | None = None) -> Verdict:
    """`candidate` must run the kernel for this case. A known `ratio` spares the timing."""
    try:
        error = max(_errors(case, candidate))
        if error > case.tolerance:
            return Verdict(case.kernel, case.shape, "wrong", detail=f"off by {error:.2g} of a row")
        if ratio is None:
            ratio = min(_ratio(run, candidate, clock) for run in case.workloads())
    except Exception as failure:
        return Verdict(case.kernel, case.shape, "failed", detail=describe_failure(failure))
    return Verdict(case.kernel, case.shape, "kept" if ratio >= _LEAST_RATIO else "slower", ratio)


def describe_failure(failure: Exception) -> str:
    return f"{type(failure).__name__}: {failure}"[:_LONGEST_DETAIL]


def _errors(case: Case, candidate: Ops) -> list[float]:
    # In float32, the reference op's own rounding does not count against the kernel.
    pairs = zip(case.trials(), replace(case, dtype=mx.float32).trials(), strict=True)
    return [
        _error(actual, expected)
        for trial, exact in pairs
        for actual, expected in zip(trial(candidate), exact(Ops()), strict=True)
    ]


def _error(actual: mx.array, expected: mx.array) -> float:
    if actual.shape != expected.shape:
        return mx.inf
    actual, expected = actual.astype(mx.float32), expected.astype(mx.float32)
    errors = mx.abs(actual - expected) / (mx.abs(expected).max(axis=-1, keepdims=True) + 1e-30)
    return float(mx.where(mx.isnan(errors), mx.inf, errors).max())


def _ratio(run: Run, candidate: Ops, clock: Clock) -> float:
    """Best time against best time. Turns alternate, so that both meet the same GPU clock."""

    def seconds(ops: Ops) -> float:
        started = clock()
        mx.eval(run(ops))
        return clock() - started

    stock, kernel = zip(
        *((seconds(Ops()), seconds(candidate)) for _ in range(_ROUNDS)), strict=True
    )
    return float(min(stock) / min(kernel))
