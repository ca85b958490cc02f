"""Which gated-delta calls the kernel covers, and how it is tried."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import mlx.core as mx

from ds4.kernels.metal.case import LAYERS, Case, Run, scratch, type_name
from ds4.kernels.ops import Ops
from ds4.metal import gated_delta
from ds4.metal.library import FLOATS

MOST_ROWS = 64
"""The kernel is timed on short spans only. On a long one, a launch per stop costs nothing."""


@dataclass(frozen=True, slots=True)
class DeltaCase(Case):
    key_heads: int
    key_size: int
    heads: int
    value_size: int
    beta: mx.Dtype
    captures: bool
    """With a single stop the twin is one launch too, so the two are timed apart."""

    @staticmethod
    def of(inputs: Sequence[mx.array], state: mx.array, stops: int) -> "DeltaCase | None":
        q, k, v, decay, beta = inputs
        _, rows, key_heads, key_size = k.shape
        _, _, heads, value_size = v.shape
        if not (
            rows <= MOST_ROWS
            and q.dtype == k.dtype == v.dtype
            and q.dtype in FLOATS
            and decay.dtype == state.dtype == mx.float32
            and decay.shape == beta.shape
            and gated_delta.covers(key_size, value_size)
        ):
            return None
        return DeltaCase(q.dtype, key_heads, key_size, heads, value_size, beta.dtype, stops > 1)

    @property
    def kernel(self) -> str:
        return "gated_delta"

    @property
    def shape(self) -> str:
        return (
            f"{type_name(self.dtype)}, {self.key_heads}/{self.heads} heads of "
            f"{self.key_size}/{self.value_size}, {type_name(self.beta)} beta, "
            + ("several stops" if self.captures else "one stop")
        )

    def family(self) -> Sequence[Case]:
        return [replace(self, captures=captures) for captures in (False, True)]

    def trials(self) -> Iterator[Run]:
        for stops in ([1, 2], [2, 3, 9], range(1, 11)) if self.captures else ([1], [9]):
            yield self._run(stops, layers=1)

    def workloads(self) -> Iterator[Run]:
        for stops in ([1, 2], range(1, 7)) if self.captures else ([1], [16]):
            yield self._run(stops, LAYERS)

    def _run(self, stops: Sequence[int], layers: int) -> Run:
        rows = stops[-1]
        # Keys longer than 1 make the recurrence diverge.
        q, k = (
            scratch(seed, (1, rows, self.key_heads, self.key_size), self.dtype) / 32
            for seed in range(2)
        )
        v = scratch(2, (1, rows, self.heads, self.value_size), self.dtype)
        decay = 0.75 + scratch(3, (1, rows, self.heads), mx.float32) / 8
        beta = mx.abs(scratch(4, (1, rows, self.heads), self.beta)) / 2
        state = scratch(5, (1, self.heads, self.value_size, self.key_size), mx.float32)

        def run(ops: Ops) -> list[mx.array]:
            # Each call waits for the one before, as layers do.
            hidden, captured = v, []
            for _ in range(layers):
                hidden, states = ops.gated_delta(q, k, hidden, decay, beta, state, stops)
                captured += states
            return [hidden, *captured]

        return run
