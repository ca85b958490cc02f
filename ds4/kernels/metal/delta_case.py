"""Which gated-delta calls the kernel covers, and how it is tried."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import mlx.core as mx

from ds4.kernels.gated_delta import DeltaWeights
from ds4.kernels.layers import Norm
from ds4.kernels.metal.case import LAYERS, Case, Run, scratch, type_name
from ds4.kernels.ops import Ops
from ds4.metal import gated_delta
from ds4.metal.library import FLOATS

MOST_ROWS = 64
"""The kernel convolves one row at a time. Stock ops convolve a long span's rows all at once."""


@dataclass(frozen=True, slots=True)
class DeltaCase(Case):
    kernel = "gated_delta"

    key_heads: int
    key_size: int
    heads: int
    value_size: int
    taps: int
    weight_types: tuple[mx.Dtype, ...]
    """Of the convolution, a_log, dt_bias and the norm. MLX compiles each combination anew."""
    decodes: bool
    """Whether each sequence has one row. Drafts and short prompts are timed apart from that."""

    @staticmethod
    def of(weights: DeltaWeights, projected: mx.array, history: mx.array) -> "DeltaCase | None":
        rows, dtype = projected.shape[1], projected.dtype
        if not (
            rows <= MOST_ROWS
            and dtype == history.dtype
            and dtype in FLOATS
            and gated_delta.covers(weights.key_size, weights.value_size)
        ):
            return None
        sizes = weights.key_heads, weights.key_size, weights.heads, weights.value_size
        types = tuple(array.dtype for array in weights.arrays)
        return DeltaCase(dtype, *sizes, history.shape[1] + 1, types, rows == 1)

    @property
    def shape(self) -> str:
        return (
            f"{type_name(self.dtype)}, {self.key_heads}/{self.heads} heads of "
            f"{self.key_size}/{self.value_size}, {self.taps} taps, "
            f"{'/'.join(map(type_name, self.weight_types))} weights, "
            + ("one row" if self.decodes else "several rows")
        )

    def family(self) -> Sequence[Case]:
        return [replace(self, decodes=decodes) for decodes in (True, False)]

    def trials(self) -> Iterator[Run]:
        for sequences, rows in ((1, 1), (3, 1)) if self.decodes else ((1, 2), (2, 5)):
            yield self._run(sequences, rows, layers=1)

    def workloads(self) -> Iterator[Run]:
        for sequences, rows in ((1, 1), (8, 1)) if self.decodes else ((1, 4), (1, 32)):
            yield self._run(sequences, rows, LAYERS)

    def _run(self, sequences: int, rows: int, layers: int) -> Run:
        heads, values = self.heads, self.heads * self.value_size
        channels = 2 * self.key_heads * self.key_size + values
        # The float32 copy of a case is the exact answer, so no weight may make it round.
        types = (mx.float32,) * 4 if self.dtype == mx.float32 else self.weight_types
        weights = DeltaWeights(
            key_heads=self.key_heads,
            key_size=self.key_size,
            heads=heads,
            value_size=self.value_size,
            convolution=scratch(0, (channels, self.taps, 1), types[0]) / 2,
            a_log=scratch(1, (heads,), types[1]) / 2 - 1,
            dt_bias=scratch(2, (heads,), types[2]),
            norm=Norm(scratch(3, (self.value_size,), types[3]), 0.01),
        )
        projected = scratch(4, (sequences, rows, channels + values + 2 * heads), self.dtype)
        history = scratch(5, (sequences, self.taps - 1, channels), self.dtype)
        state = scratch(6, (sequences, heads, self.value_size, self.key_size), mx.float32)

        def run(ops: Ops) -> list[mx.array]:
            results = ops.gated_delta(weights, projected, history, state)
            for _ in range(layers - 1):
                # Each call waits for the one before, as layers do.
                waiting = mx.depends(projected, list(results))
                results = ops.gated_delta(weights, waiting, *results[1:])
            return list(results)

        return run
