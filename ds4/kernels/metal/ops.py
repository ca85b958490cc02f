"""Sends each call to its Metal kernel if its case was kept, and otherwise to the reference op."""

import time
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from functools import cache, partial
from weakref import WeakValueDictionary

import mlx.core as mx

from ds4.kernels.decode_step import DecodeStep
from ds4.kernels.gated_delta import DeltaResult, DeltaWeights
from ds4.kernels.layers import AddNorm, Heads, Norm, Offset, Prologue
from ds4.kernels.metal.attend_case import MOST_ROWS, AttendCase
from ds4.kernels.metal.calibration import settle
from ds4.kernels.metal.case import Case
from ds4.kernels.metal.check import Clock
from ds4.kernels.metal.delta_case import DeltaCase
from ds4.kernels.metal.layer_cases import AddNormCase, PrologueCase
from ds4.kernels.metal.rope_table import RopeTable
from ds4.kernels.metal.rows_case import RowsCase
from ds4.kernels.metal.sample_case import SampleCase
from ds4.kernels.ops import Ops
from ds4.kernels.reference_8bit import Rows8
from ds4.kernels.reference_sampling import Draw
from ds4.kernels.segment import Segment
from ds4.kernels.verdict import Verdict
from ds4.metal import attention, checkpoint, gated_delta, layers, sampling
from ds4.metal.library import Library


class MetalOps(Ops):
    name = "Metal"
    fuses_decode = True

    def __init__(
        self, library: Library, kept: Iterable[Case] = (), clock: Clock = time.perf_counter
    ) -> None:
        self._library = library
        self._kept = set(kept)
        self._clock = clock
        self._declined: dict[Case, None] = {}
        """The cases that a kernel covers but the reference op ran, in order of first use."""
        self._rope_tables: WeakValueDictionary[int, RopeTable] = WeakValueDictionary()
        """By the id of a rotation, for as long as a prologue uses it."""

    def calibrate(
        self, warmup: Callable[[], None], step: DecodeStep | None = None
    ) -> tuple[Verdict, ...]:
        warmup()
        cases = dict.fromkeys(relative for case in self._declined for relative in case.family())
        verdicts = settle(
            cases, lambda case: MetalOps(self._library, [case]), step, self._choose, self._clock
        )
        mx.clear_cache()
        return verdicts

    def add_norm(self, norm: Norm) -> AddNorm:
        reference, case = super().add_norm(norm), AddNormCase.of(norm)

        def run(x: mx.array, y: mx.array) -> tuple[mx.array, mx.array]:
            if x.shape == y.shape and x.dtype == y.dtype == norm.weight.dtype and self._runs(case):
                return layers.add_norm(self._library, x, y, norm.weight, norm.eps)
            return reference(x, y)

        return run

    def attention_prologue(self, heads: Heads) -> Prologue:
        reference = super().attention_prologue(heads)
        case_for = cache(partial(PrologueCase.of, heads))
        rope_table = self._rope_tables.setdefault(id(heads.rope), RopeTable(heads))
        query, key = heads.query_norm, heads.key_norm
        weights, eps = ((query.weight, key.weight), key.eps) if query and key else (None, 0.0)

        def run(projected: mx.array, offset: Offset) -> Sequence[mx.array]:
            batch, tokens, width = projected.shape
            case = case_for(projected.dtype, width)
            if case is None or not self._runs(case):
                return reference(projected, offset)
            table = rope_table.at(offset, batch, tokens)
            return layers.attention_prologue(
                self._library, case.layout, projected, table, weights, eps
            )

        return run

    def attend(
        self,
        queries: mx.array,
        segments: Sequence[Segment],
        scale: float,
        sinks: mx.array | None = None,
    ) -> mx.array:
        if len(segments) == 1 or not self._runs(AttendCase.of(queries, segments[0], sinks)):
            return super().attend(queries, segments, scale, sinks)
        outputs, start = [], 0
        for group in _groups(segments):
            rows = sum(segment.rows for segment in group)
            own = queries if len(group) == len(segments) else queries[start : start + rows]
            attend = super().attend if len(group) == 1 else self._attend_together
            outputs.append(attend(own, group, scale, sinks))
            start += rows
        return mx.concatenate(outputs) if len(outputs) > 1 else outputs[0]

    def gated_delta(
        self, weights: DeltaWeights, projected: mx.array, history: mx.array, state: mx.array
    ) -> DeltaResult:
        if not self._runs(DeltaCase.of(weights, projected, history)):
            return super().gated_delta(weights, projected, history, state)
        arrays, eps = weights.arrays, weights.norm.eps
        return gated_delta.gated_delta(self._library, projected, history, state, arrays, eps)

    def pack(
        self, keys: mx.array, values: mx.array, first: int, count: int
    ) -> tuple[mx.array, mx.array]:
        if not self._runs(RowsCase.of("pack", keys, values, count, keys.dtype)):
            return super().pack(keys, values, first, count)
        return checkpoint.copy_rows(self._library, keys, values, first, count, count)

    def restore(
        self, keys: mx.array, values: mx.array, capacity: int, count: int | None = None
    ) -> tuple[mx.array, mx.array]:
        count = keys.shape[2] if count is None else count
        if not self._runs(RowsCase.of("restore", keys, values, count, keys.dtype)):
            return super().restore(keys, values, capacity, count)
        return checkpoint.copy_rows(self._library, keys, values, 0, count, capacity)

    def pack_8bit(
        self, keys: mx.array, values: mx.array, first: int, count: int
    ) -> tuple[Rows8, Rows8]:
        if not self._runs(RowsCase.of("pack_8bit", keys, values, count, keys.dtype)):
            return super().pack_8bit(keys, values, first, count)
        packed = checkpoint.pack_8bit(self._library, keys, values, first, count)
        return Rows8(*packed[:2]), Rows8(*packed[2:])

    def restore_8bit(
        self, keys: Rows8, values: Rows8, capacity: int, dtype: mx.Dtype
    ) -> tuple[mx.array, mx.array]:
        count = keys.codes.shape[2]
        if not self._runs(RowsCase.of("restore_8bit", keys.codes, values.codes, count, dtype)):
            return super().restore_8bit(keys, values, capacity, dtype)
        return checkpoint.restore_8bit(self._library, [*keys, *values], capacity, dtype)

    def sample(self, logits: mx.array, draws: Sequence[Draw]) -> mx.array:
        if not self._runs(SampleCase.of(logits, draws)):
            return super().sample(logits, draws)
        return sampling.sample(self._library, logits, draws)

    def _choose(self, cases: Iterable[Case]) -> Collection[Case]:
        self._kept, self._declined = set(cases), {}
        return self._declined

    def _runs(self, case: Case | None) -> bool:
        if case in self._kept:
            return True
        if case is not None:
            self._declined[case] = None
        return False

    def _attend_together(
        self, queries: mx.array, segments: Sequence[Segment], scale: float, sinks: mx.array | None
    ) -> mx.array:
        extents = tuple(
            attention.Extent(each.rows, each.length, each.window or each.length, each.keys.shape[2])
            for each in segments
        )
        keys, values = [each.keys for each in segments], [each.values for each in segments]
        return attention.attend(self._library, queries, keys, values, extents, scale, sinks)


class UncheckedMetalOps(MetalOps):
    """Runs every kernel that covers a call. The emulator's speed could not decide which to keep."""

    def calibrate(
        self, warmup: Callable[[], None], step: DecodeStep | None = None
    ) -> tuple[Verdict, ...]:
        return ()

    def _runs(self, case: Case | None) -> bool:
        return case is not None


def _groups(segments: Sequence[Segment]) -> Iterator[list[Segment]]:
    """Neighbours that fit one call of the kernel. A long segment is always alone."""
    group: list[Segment] = []
    for segment in segments:
        if group and (
            len(group) == attention.GROUPS * attention.SLOTS
            or max(segment.rows, group[0].rows) > MOST_ROWS
        ):
            yield group
            group = []
        group.append(segment)
    yield group
