"""The work that calibration runs on a model, to decide which kernels serve it."""

from collections.abc import Iterator
from itertools import count

import mlx.core as mx

from ds4.kernels.reference_sampling import Draw
from ds4.model.forward.runner import Runner
from ds4.model.forward.span import Span
from ds4.model.loading import weight_bytes

_BATCHES = (4, 16)
_SCRATCH_BYTES = 512 << 20
"""The most that the caches of a tried batch may take, unless it is only a pair."""
_MOST_TOKENS = 64


def warmup(runner: Runner) -> None:
    """Shows the ops every shape that this model will give them. Nothing is evaluated."""
    caches = runner.new_cache(), runner.new_cache()
    logits = runner.forward([Span(cache, (1, 2), stops=(2,)) for cache in caches]).logits
    assert logits is not None
    runner.ops.sample(logits, [Draw(0, 1.0)] * len(caches))
    caches[0].fork(caches[0].mark())


class RunnerStep:
    """A runner's decode step, as `ds4.kernels.decode_step.DecodeStep` describes it."""

    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        model, cache_bytes = runner.model, runner.footprint.cache_bytes(_MOST_TOKENS)
        family = type(model).__module__.rpartition(".")[2]
        self.model = f"{family}, {weight_bytes(model)} bytes and {cache_bytes} a stream"
        # A step holds each recurrent state twice: the one it reads, and the one it writes.
        fitting = [size for size in _BATCHES if 2 * size * cache_bytes <= _SCRATCH_BYTES]
        self.streams = (1, *(fitting or [2]))

    def logits(self, streams: int) -> Iterator[mx.array]:
        runner = self._runner
        caches = [runner.new_cache() for _ in range(streams)]
        for step in count():
            spans = [
                Span(cache, [(11 + 37 * step + 13 * row) % runner.vocabulary])
                for row, cache in enumerate(caches)
            ]
            logits = runner.forward(spans).logits
            assert logits is not None
            yield logits

    def sample(self, logits: mx.array) -> mx.array:
        draws = [Draw(row, 1.0, top_k=20, top_p=0.95) for row in range(logits.shape[0])]
        return self._runner.ops.sample(logits, draws)
