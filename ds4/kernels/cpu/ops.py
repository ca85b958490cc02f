"""The CPU kernels behind the op interface."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, TypeVar

import mlx.core as mx

from ds4.kernels.cpu.build import load_kernels
from ds4.kernels.cpu.machine import InstructionSet
from ds4.kernels.gated_delta import DeltaResult, DeltaWeights
from ds4.kernels.layers import (
    Block,
    BlockEnd,
    BlockStart,
    FeedForward,
    Layer,
    LayerNorm,
    Matrix,
    Norm,
    Rope,
    Rotation,
)
from ds4.kernels.ops import Ops
from ds4.kernels.reference_sampling import Draw
from ds4.kernels.segment import Segment

log = logging.getLogger(__name__)

_HEAD_STEP = 16
"""The kernels take heads whose size is a multiple of this."""

_Weights = TypeVar("_Weights")
_Callable = TypeVar("_Callable")


class CpuOps(Ops):
    attends_alone = True
    speeds_up_layers = True

    def __init__(self, isa: InstructionSet, threads: int) -> None:
        """Compiles the kernels if they are not in the cache. Raises BuildError."""
        self.name = f"CPU kernels ({isa.label}, {threads} thread{'s' * (threads > 1)})"
        self._kernels: Any = load_kernels(isa)
        self._threads = self._kernels.start_threads(threads)
        self._refusals: set[str] = set()

    def attend(
        self,
        queries: mx.array,
        segments: Sequence[Segment],
        scale: float,
        sinks: mx.array | None = None,
    ) -> mx.array:
        if not _heads_fit(segments[0]):
            return super().attend(queries, segments, scale, sinks)
        out: mx.array = self._kernels.attend(self._threads, queries, segments, scale, sinks, None)
        return out

    def attend_masked(
        self,
        queries: mx.array,
        segment: Segment,
        mask: mx.array,
        scale: float,
        sinks: mx.array | None = None,
    ) -> mx.array:
        if not _heads_fit(segment):
            return super().attend_masked(queries, segment, mask, scale, sinks)
        whole = [replace(segment, window=None)]
        out: mx.array = self._kernels.attend(self._threads, queries, whole, scale, sinks, mask)
        return out

    def attend_whole(
        self,
        queries: mx.array,
        keys: mx.array,
        values: mx.array,
        lengths: Sequence[int],
        scale: float,
        *,
        causal: bool = False,
        reach: int | None = None,
    ) -> mx.array:
        inputs = queries, keys, values, lengths, scale
        if keys.shape[2] % _HEAD_STEP:
            return super().attend_whole(*inputs, causal=causal, reach=reach)
        behind = len(keys) if reach is None else reach
        ahead = 0 if causal else behind
        out: mx.array = self._kernels.attend_whole(self._threads, *inputs, behind, ahead)
        return out

    def write_rows(
        self,
        rows: mx.array,
        buffers: Sequence[mx.array],
        starts: Sequence[int],
        counts: Sequence[int],
    ) -> None:
        self._kernels.write_rows(rows, buffers, starts, counts)

    def gated_delta(
        self, weights: DeltaWeights, projected: mx.array, history: mx.array, state: mx.array
    ) -> DeltaResult:
        if weights.key_size % _HEAD_STEP:
            return super().gated_delta(weights, projected, history, state)
        inputs = (projected, history, state, *weights.arrays)
        output, history, state = self._kernels.gated_delta(self._threads, inputs, weights.norm.eps)
        return output, history, state

    def sample(self, logits: mx.array, draws: Sequence[Draw]) -> mx.array:
        tokens: mx.array = self._kernels.sample(self._threads, logits, draws)
        return tokens

    def linear(self, matrix: Matrix) -> Layer:
        return self._layer(self._kernels.linear, super().linear, matrix)

    def embedding(self, matrix: Matrix) -> Layer:
        return self._layer(self._kernels.embedding, super().embedding, matrix)

    def rms_norm(self, norm: Norm) -> Layer:
        return self._layer(self._kernels.rms_norm, super().rms_norm, norm)

    def layer_norm(self, norm: LayerNorm) -> Layer:
        return self._layer(self._kernels.layer_norm, super().layer_norm, norm)

    def rope(self, rotation: Rotation) -> Rope:
        return self._layer(self._kernels.rope, super().rope, rotation)

    def feed_forward(self, weights: FeedForward) -> Layer:
        return self._layer(self._kernels.feed_forward, super().feed_forward, weights)

    def block_start(self, block: Block) -> BlockStart:
        return self._layer(self._kernels.block_start, super().block_start, block)

    def block_end(self, block: Block) -> BlockEnd:
        return self._layer(self._kernels.block_end, super().block_end, block)

    def _layer(
        self, kernel: Any, reference: Callable[[_Weights], _Callable], weights: _Weights
    ) -> _Callable:
        """Falls back on the reference op, which still uses this object's smaller kernels."""
        try:
            layer: _Callable = kernel(self._threads, weights)
        except ValueError as refusal:
            if str(refusal) not in self._refusals:
                self._refusals.add(str(refusal))
                log.info("%s, so some layers run on slower ops", refusal)
            return reference(weights)
        return layer


def _heads_fit(segment: Segment) -> bool:
    return not (segment.keys.shape[3] % _HEAD_STEP or segment.values.shape[3] % _HEAD_STEP)
