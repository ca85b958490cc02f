"""Which sampling calls the kernel covers, and how it is tried."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import mlx.core as mx

from ds4.kernels.metal.case import LAYERS, Case, Run, type_name
from ds4.kernels.ops import Ops
from ds4.kernels.reference_sampling import Draw
from ds4.metal import sampling
from ds4.metal.library import FLOATS

_FILTERS = (
    Draw(0, 0.7, top_k=20, top_p=0.8),
    Draw(0, 1.0, top_p=0.95),
    Draw(0, 1.0),
    Draw(0, 0.0),
    Draw(0, 4.0, top_k=3),
    Draw(0, 2.0, top_p=0.1),
    Draw(0, 3.0, top_p=0.45),
    Draw(0, 3.0, min_p=0.5),
    Draw(0, 1.5, top_k=100, top_p=0.5, min_p=0.1),
)


@dataclass(frozen=True, slots=True)
class SampleCase(Case):
    kernel = "sample"
    tolerance = 0.0

    vocabulary: int
    sorts: bool
    """Whether the reference op would sort, for top-k or top-p. It is far cheaper if not."""

    @staticmethod
    def of(logits: mx.array, draws: Sequence[Draw]) -> "SampleCase | None":
        drawn = [draw for draw in draws if draw.temperature]
        if not drawn or logits.dtype not in FLOATS or logits.shape[1] not in sampling.VOCABULARIES:
            return None
        return SampleCase(logits.dtype, logits.shape[1], any(map(_sorts, drawn)))

    @property
    def shape(self) -> str:
        filters = "top-k or top-p" if self.sorts else "no top-k or top-p"
        return f"{type_name(self.dtype)}, {self.vocabulary} tokens, {filters}"

    def family(self) -> Sequence[Case]:
        # Penalties and grammars turn logits into float32.
        dtypes = dict.fromkeys((self.dtype, mx.float32))
        return [SampleCase(dtype, self.vocabulary, s) for dtype in dtypes for s in (True, False)]

    def trials(self) -> Iterator[Run]:
        filters = [draw for draw in _FILTERS if self.sorts or not _sorts(draw)]
        yield self._run(filters * 4, calls=1)

    def workloads(self) -> Iterator[Run]:
        for draw in _FILTERS[:2] if self.sorts else _FILTERS[2:3]:
            yield self._run([draw], LAYERS)

    def _run(self, filters: Sequence[Draw], calls: int) -> Run:
        draws = [
            replace(draw, key=(row + 1) * 0x9E3779B97F4A7C15 % 2**64)
            for row, draw in enumerate(filters)
        ]
        # Like a model's: a few likely tokens over a long tail. Quarters fit every float type.
        noise = mx.random.gumbel((len(draws), self.vocabulary), key=mx.random.key(0))
        logits = (mx.round(noise * 8) / 4).astype(self.dtype)

        def run(ops: Ops) -> list[mx.array]:
            # Each call waits for the one before, as steps do: the GPU would run them side by side.
            tokens = ops.sample(logits, draws)
            for _ in range(calls - 1):
                tokens = ops.sample(logits + (tokens[:, None] * 0).astype(self.dtype), draws)
            return [tokens]

        return run


def _sorts(draw: Draw) -> bool:
    return draw.top_k > 0 or draw.top_p < 1
