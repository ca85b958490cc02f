"""Which attention calls the kernel covers, and how it is tried."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import mlx.core as mx

from ds4.kernels.metal.case import LAYERS, Case, Run, scratch, type_name
from ds4.kernels.ops import Ops
from ds4.kernels.segment import Segment
from ds4.metal import attention
from ds4.metal.library import FLOATS

MOST_ROWS = 8
"""Each row reads the keys anew, so a longer segment is better served by matrix products."""

_Sequence = tuple[int, int, int | None]
"""Rows, length and window."""


@dataclass(frozen=True, slots=True)
class AttendCase(Case):
    kernel = "attend"

    heads: int
    kv_heads: int
    size: int
    sinks: mx.Dtype | None

    @staticmethod
    def of(queries: mx.array, first: Segment, sinks: mx.array | None) -> "AttendCase | None":
        """Returns None if the kernel does not cover the call. All its segments are like `first`."""
        _, heads, _, size = queries.shape
        keys, values = first.keys, first.values
        if not (
            queries.dtype == keys.dtype == values.dtype
            and queries.dtype in FLOATS
            and size in attention.SIZES
            and keys.shape == values.shape
            and heads % keys.shape[1] == 0
        ):
            return None
        sink_type = None if sinks is None else sinks.dtype
        return AttendCase(queries.dtype, heads, keys.shape[1], size, sink_type)

    @property
    def shape(self) -> str:
        sinks = "" if self.sinks is None else f", {type_name(self.sinks)} sinks"
        return f"{type_name(self.dtype)}, {self.heads}/{self.kv_heads} heads of {self.size}{sinks}"

    def trials(self) -> Iterator[Run]:
        yield self._run([(1, 1, None), (3, 70, None), (2, 45, 16), (1, 333, None)], layers=1)
        yield self._run([(1, 2 + 5 * index, None) for index in range(10)], layers=1)

    def workloads(self) -> Iterator[Run]:
        yield self._run([(1, length, None) for length in (300, 700, 2000, 8000)], LAYERS)
        yield self._run([(1, 100 + 50 * index, None) for index in range(8)], LAYERS)

    def _run(self, sequences: Sequence[_Sequence], layers: int) -> Run:
        segments = [self._segment(2 + 2 * index, *own) for index, own in enumerate(sequences)]
        rows = sum(segment.rows for segment in segments)
        queries = scratch(0, (rows, self.heads, 1, self.size), self.dtype)
        sinks = None if self.sinks is None else scratch(1, (self.heads,), self.sinks)

        def run(ops: Ops) -> list[mx.array]:
            # Each call waits for the one before, as layers do.
            hidden = queries
            for _ in range(layers):
                hidden = ops.attend(hidden, segments, self.size**-0.5, sinks)
            return [hidden]

        return run

    def _segment(self, seed: int, rows: int, length: int, window: int | None) -> Segment:
        shape = (1, self.kv_heads, length, self.size)
        junk = [(0, 0), (0, 0), (0, 3), (0, 0)]
        keys, values = (
            mx.pad(scratch(seed + index, shape, self.dtype), junk, constant_values=mx.nan)
            for index in range(2)
        )
        return Segment(rows, keys, values, length, window)
