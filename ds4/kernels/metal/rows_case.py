"""Which checkpoint copies the kernels cover, and how they are tried."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Literal, get_args

import mlx.core as mx

from ds4.kernels.metal.case import LAYERS, Case, Run, scratch, type_name
from ds4.kernels.ops import Ops
from ds4.kernels.reference_8bit import quantize
from ds4.metal import checkpoint
from ds4.metal.library import FLOATS

Copy = Literal["pack", "restore", "pack_8bit", "restore_8bit"]


@dataclass(frozen=True, slots=True)
class RowsCase(Case):
    copy: Copy
    heads: int
    key_size: int
    value_size: int

    @staticmethod
    def of(
        copy: Copy, keys: mx.array, values: mx.array, count: int, dtype: mx.Dtype
    ) -> "RowsCase | None":
        if count == 0 or keys.dtype != values.dtype or keys.shape[:3] != values.shape[:3]:
            return None
        case = RowsCase(dtype, copy, keys.shape[1], keys.shape[3], values.shape[3])
        return case if keys.shape[0] == 1 and case._is_covered() else None

    @property
    def kernel(self) -> str:
        return self.copy

    @property
    def shape(self) -> str:
        return f"{type_name(self.dtype)}, {self.heads} heads of {self.key_size}/{self.value_size}"

    @property
    def tolerance(self) -> float:
        # A value halfway between two codes may take either: one part in 127.
        return 0.0 if self.copy in ("pack", "restore") else 0.01

    def family(self) -> Sequence[Case]:
        cases = (replace(self, copy=copy) for copy in get_args(Copy))
        return [case for case in cases if case._is_covered()]

    def trials(self) -> Iterator[Run]:
        yield self._run(rows=21, first=17, count=19, layers=1)
        yield self._run(rows=5, first=0, count=1, layers=1)

    def workloads(self) -> Iterator[Run]:
        yield self._run(rows=1024, first=300, count=1000, layers=LAYERS)

    def _is_covered(self) -> bool:
        unit = checkpoint.GROUP if self.copy.endswith("8bit") else checkpoint.LOSSLESS_UNIT
        sizes = self.key_size, self.value_size
        return self.dtype in FLOATS and all(size and size % unit == 0 for size in sizes)

    def _run(self, rows: int, first: int, count: int, layers: int) -> Run:
        keys, values = (
            scratch(seed, (1, self.heads, rows, size), self.dtype)
            for seed, size in enumerate((self.key_size, self.value_size))
        )
        packed = quantize(keys), quantize(values)

        def once(ops: Ops) -> Sequence[mx.array]:
            match self.copy:
                case "pack":
                    return ops.pack(keys, values, first, count)
                case "restore":
                    return ops.restore(keys, values, rows + 3, count)
                case "pack_8bit":
                    return [*chain(*ops.pack_8bit(keys, values, first, count))]
                case "restore_8bit":
                    return ops.restore_8bit(*packed, rows + 3, self.dtype)

        return lambda ops: [array for _ in range(layers) for array in once(ops)]
