"""A loaded embedding model or reranker: token ids in, one vector or score for each input out."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import mlx.core as mx
import numpy as np
from mlx import nn
from mlx_lm.utils import get_total_parameters
from numpy.typing import NDArray

from ds4.errors import EngineError
from ds4.kernels.layers import DECODE_ROWS
from ds4.kernels.ops import Ops
from ds4.kernels.selection import select_ops
from ds4.model.architectures.encoders.network import Packed
from ds4.model.install_kernels import install_kernels
from ds4.model.loading import explained, load_module, quantization, weight_bytes
from ds4.model.memory import check_fit, memory_budget
from ds4.model.source.recipe import Dense, Recipe
from ds4.model.source.source import ModelSource
from ds4.settings import Settings

Vectors = NDArray[np.float32]

_POOLINGS: dict[str, Callable[[Vectors, int], Any]] = {
    "cls": lambda rows, _: rows[0],
    "lasttoken": lambda rows, _: rows[-1],
    "max": lambda rows, _: rows.max(0),
    "mean": lambda rows, _: rows.sum(0) / len(rows),
    "mean_sqrt_len_tokens": lambda rows, _: rows.sum(0) / len(rows) ** 0.5,
    "weightedmean": lambda rows, first: np.average(rows, 0, first + 1 + np.arange(len(rows))),
}
"""Each takes the hidden states to pool, and the position of the first."""


@dataclass(frozen=True)
class EncoderInput:
    tokens: Sequence[int]
    types: Sequence[int] | None = None
    """Which text of a pair each token belongs to, for models that are told."""
    unpooled: int = 0
    """How many tokens at the start are left out of pooling."""
    truncated: bool = False


class EncoderModel:
    """Make it and use it on one thread."""

    def __init__(self, source: ModelSource, recipe: Recipe, settings: Settings) -> None:
        self._recipe = recipe
        network: Any = load_module(source)
        self.parameters: int = get_total_parameters(network)
        self.quantization = quantization(network)
        ops = select_ops(settings)
        # The Metal kernels are for decode steps, so a Mac runs encoders on stock ops.
        self.ops = ops if ops.speeds_up_layers else Ops()
        with explained(source):
            if recipe.answers:
                network.score_by_answer(*recipe.answers)
            network.pop("lm_head", None)
            network.dense = [_load_dense(dense) for dense in recipe.dense]
            self.weight_bytes = weight_bytes(network)
            check_fit(source.name, self.weight_bytes, memory_budget(settings))
            if self.ops.speeds_up_layers:
                install_kernels(network, self.ops)
            mx.eval(network.parameters())
            self._network = network
            self.dimensions: int = self.run([EncoderInput([0])]).shape[1]
        self.max_positions: int = network.max_positions
        config = source.config
        self.token_bytes: int = 4 * (3 * config["intermediate_size"] + 8 * config["hidden_size"])
        """The working memory that a token takes in one layer, at most."""

    def run(
        self, inputs: Sequence[EncoderInput], between_layers: Callable[[], None] = lambda: None
    ) -> Vectors:
        """One pass. Returns [inputs, dimensions], before normalization or a score's sigmoid."""
        network, lengths = self._network, [len(own.tokens) for own in inputs]
        batch = Packed(
            tokens=_joined([own.tokens for own in inputs]),
            types=_joined([own.types or np.zeros(len(own.tokens), int) for own in inputs]),
            positions=_joined([np.arange(length) for length in lengths]),
            lengths=lengths,
            ops=self.ops,
        )
        x = network.embed(batch)
        for layer in network.layers:
            x = layer(x, batch)
            # A short query takes less time than these waits would.
            if len(x) > DECODE_ROWS:
                mx.eval(x)
                between_layers()
        hidden = np.asarray(network.finish(x).astype(mx.float32))
        parts = zip(np.split(hidden, np.cumsum(lengths[:-1], dtype=int)), inputs, strict=True)
        x = mx.array(np.array([self._pool(*part) for part in parts], np.float32))
        for linear, dense in zip(network.dense, self._recipe.dense, strict=True):
            x = mx.tanh(linear(x)) if dense.tanh else linear(x)
        result: Vectors = np.array(network.score(x) if self._recipe.kind == "reranker" else x)
        if not np.isfinite(result).all():
            raise EngineError("the model's output is not finite; if it is float16, use bfloat16")
        return result

    def _pool(self, hidden: Vectors, own: EncoderInput) -> Any:
        first = min(own.unpooled, len(hidden) - 1)
        return np.hstack([_POOLINGS[mode](hidden[first:], first) for mode in self._recipe.pooling])


def _joined(parts: Sequence[Any]) -> mx.array:
    return mx.array(np.concatenate(parts, dtype=np.int32))


def _load_dense(dense: Dense) -> nn.Linear:
    weights: Any = mx.load(str(dense.weights))
    outputs, inputs = weights["linear.weight"].shape
    linear = nn.Linear(inputs, outputs, bias="linear.bias" in weights)
    linear.load_weights([(name.removeprefix("linear."), array) for name, array in weights.items()])
    return linear
