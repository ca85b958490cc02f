"""What calibration needs of a model in order to check a whole decode step."""

from collections.abc import Iterator
from typing import Protocol

import mlx.core as mx


class DecodeStep(Protocol):
    model: str
    """Tells this model from others with different sizes. The verdict is stored under it."""
    streams: tuple[int, ...]
    """The batch sizes to try."""

    def logits(self, streams: int) -> Iterator[mx.array]:
        """Yields each step's lazy [streams, vocabulary] logits, from new caches and fixed text."""

    def sample(self, logits: mx.array) -> mx.array:
        """Draws a token for each row, with top-k, top-p and fixed seeds."""
