"""What every encoder offers, and the packed batch that it runs on."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import mlx.core as mx
from mlx import nn

from ds4.kernels.ops import Ops


@dataclass(frozen=True, kw_only=True)
class Packed:
    """Whole sequences, one after another. Each array has an entry for each token."""

    tokens: mx.array
    types: mx.array
    """Which text of a pair the token belongs to."""
    positions: mx.array
    lengths: Sequence[int]
    ops: Ops


class Network(nn.Module):
    """A pass is `embed`, then `layer(x, batch)` for each of `layers`, and then `finish`."""

    layers: list[Any]
    max_positions: int

    def embed(self, batch: Packed) -> mx.array:
        raise NotImplementedError

    def finish(self, x: mx.array) -> mx.array:
        """Returns the hidden states, [tokens, width]."""
        return x

    def score(self, pooled: mx.array) -> mx.array:
        """A reranker's logits, [sequences, 1]."""
        raise NotImplementedError


def is_classifier(config: dict[str, Any]) -> bool:
    return "ForSequenceClassification" in str(config.get("architectures"))
