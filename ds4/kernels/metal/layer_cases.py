"""Which norms and attention prologues the fused decode kernels cover, and how they are tried."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import mlx.core as mx
from mlx.nn.layers.positional_encoding import RoPE

from ds4.kernels.layers import Heads, Norm, Offset
from ds4.kernels.metal.case import LAYERS, Case, Run, scratch, type_name
from ds4.kernels.ops import Ops
from ds4.metal.layers import WIDEST, HeadLayout
from ds4.metal.library import FLOATS

_EPS = 0.25
"""Large enough that a kernel which ignores it is found wrong."""


@dataclass(frozen=True, slots=True)
class AddNormCase(Case):
    kernel = "add_norm"

    width: int

    @staticmethod
    def of(norm: Norm) -> "AddNormCase | None":
        dtype, width = norm.weight.dtype, norm.weight.size
        covered = dtype in FLOATS and width % 4 == 0 and 8 <= width <= WIDEST
        return AddNormCase(dtype, width) if covered else None

    @property
    def shape(self) -> str:
        return f"{type_name(self.dtype)}, rows of {self.width}"

    def trials(self) -> Iterator[Run]:
        yield self._run(rows=3, layers=1)

    def workloads(self) -> Iterator[Run]:
        for rows in (1, 8):
            yield self._run(rows, 2 * LAYERS)

    def _run(self, rows: int, layers: int) -> Run:
        x, y = (scratch(seed, (rows, 1, self.width), self.dtype) for seed in range(2))
        norm = Norm(scratch(2, (self.width,), self.dtype), _EPS)

        def run(ops: Ops) -> list[mx.array]:
            add_norm, pair = ops.add_norm(norm), (x, y)
            for _ in range(layers):
                pair = add_norm(*pair)
            return list(pair)

        return run


@dataclass(frozen=True, slots=True)
class PrologueCase(Case):
    kernel = "attention_prologue"

    layout: HeadLayout
    width: int

    @staticmethod
    def of(heads: Heads, dtype: mx.Dtype, width: int) -> "PrologueCase | None":
        norms = [norm for norm in (heads.query_norm, heads.key_norm) if norm]
        if not (
            dtype in FLOATS
            and heads.size >= 8
            and heads.size % 2 == heads.rotated % 2 == 0
            and len(norms) != 1
            and all(norm.weight.dtype == dtype and norm.eps == norms[0].eps for norm in norms)
        ):
            return None
        sizes = heads.queries, heads.keys, heads.size, heads.rotated
        layout = HeadLayout(*sizes, heads.interleaved, bool(norms), heads.gated)
        return PrologueCase(dtype, layout, width)

    @property
    def shape(self) -> str:
        heads, kv_heads, size, rotated, *_ = layout = self.layout
        traits = [name for name in ("interleaved", "normed", "gated") if getattr(layout, name)]
        sizes = f"{heads}/{kv_heads} heads of {size} in {self.width}, {rotated} rotated"
        return ", ".join([type_name(self.dtype), sizes, *traits])

    def trials(self) -> Iterator[Run]:
        yield self._run(batch=3, tokens=1, offset=mx.array([0, 70_001, 13]), layers=1)
        yield self._run(batch=1, tokens=2, offset=41, layers=1)

    def workloads(self) -> Iterator[Run]:
        yield self._run(batch=1, tokens=1, offset=900, layers=LAYERS)
        yield self._run(batch=8, tokens=1, offset=100 * mx.arange(8), layers=LAYERS)

    def _run(self, batch: int, tokens: int, offset: Offset, layers: int) -> Run:
        layout = self.layout
        projected = scratch(0, (batch, tokens, self.width), self.dtype)
        query_norm, key_norm = (
            Norm(scratch(seed, (layout.size,), self.dtype), _EPS) if layout.normed else None
            for seed in (1, 2)
        )

        def run(ops: Ops) -> list[mx.array]:
            # A new rotation has no angles yet, as at the start of a step.
            rope: Any = RoPE(layout.rotated, layout.interleaved)
            prologue = ops.attention_prologue(
                Heads(
                    queries=layout.heads,
                    keys=layout.kv_heads,
                    size=layout.size,
                    gated=layout.gated,
                    query_norm=query_norm,
                    key_norm=key_norm,
                    rope=rope,
                    rotated=layout.rotated,
                    interleaved=layout.interleaved,
                )
            )
            outputs = list(prologue(projected, offset))
            for _ in range(layers - 1):
                # Each call waits for the one before, as layers do.
                outputs = list(prologue(mx.depends(projected, outputs), offset))
            return outputs

        return run
