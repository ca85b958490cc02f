"""Image rows in a pass: their embeddings, their positions, and what they may attend to.

All of it follows from the sequence's own list of images. Nothing is kept on the model or in a
cache, so forks, rebuilds and checkpoints from disk need no care.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from ds4.kernels.layers import Layer
from ds4.tokens import ImageRows


@dataclass(frozen=True, kw_only=True)
class Splicing:
    """How one language model takes image rows."""

    embed: Layer
    pad_token: int = 0
    """What the model is told that an image row's token is."""
    bidirectional: bool = False
    """Whether the rows of an image all see each other on sliding-window layers."""
    frequencies: NDArray[np.float32] | None = None
    """For M-RoPE, [3, rotated pairs]: radians for each step in time, down and across."""


class PromptImages:
    """One sequence's images, and the features of those that it has yet to compute."""

    def __init__(self, splicing: Splicing, images: Sequence[ImageRows]) -> None:
        self.splicing = splicing
        self.features: dict[ImageRows, mx.array] = {}
        self._images = images
        self._starts = [image.start for image in images]
        self._ends = [image.end for image in images]
        # Under M-RoPE an image takes up only as many positions as its longer side has rows.
        saved = (max(image.grid) - (image.end - image.start) for image in images)
        self._shifts = list(accumulate(saved, initial=0))

    def within(self, start: int, end: int | None = None) -> Sequence[ImageRows]:
        """The images that have a row in that range."""
        last = None if end is None else bisect_left(self._starts, end)
        return self._images[bisect_right(self._ends, start) : last]

    def shift(self, row: int) -> int:
        """What the images that end before a row add to its rotary position."""
        if self.splicing.frequencies is None:
            return 0
        return self._shifts[bisect_right(self._ends, row)]

    def span_end(self, start: int, end: int) -> int:
        """Where a span that should cover this range must end. `start` if it cannot run yet.

        It stops before an image without features, and goes on to the end of a bidirectional one.
        """
        for image in self.within(start, end):
            if image not in self.features:
                return max(start, image.start)
            if self.splicing.bidirectional:
                end = max(end, image.end)
        return end

    def may_cut(self, row: int) -> bool:
        """Whether a pass may end just before that row."""
        return not (self.splicing.bidirectional and self.within(row, row))


@dataclass(frozen=True)
class Extent:
    """A span as `ImagePass` sees it."""

    images: PromptImages | None
    start: int
    end: int

    def overlaps(self) -> Iterator[tuple[ImageRows, slice, slice]]:
        """Each image in it, with the rows that they share: in the span, and in the image."""
        for image in self.images.within(self.start, self.end) if self.images else ():
            first, last = max(image.start, self.start), min(image.end, self.end)
            own = slice(first - image.start, last - image.start)
            yield image, slice(first - self.start, last - self.start), own


class ImagePass:
    """The image rows of one pass that has some."""

    def __init__(self, splicing: Splicing, extents: Sequence[Extent], packed: bool) -> None:
        self.splicing = splicing
        self._extents = extents
        self._packed = packed
        self.embeddings: mx.array | None = None

    def splice(self, tokens: mx.array) -> mx.array:
        """Sets `embeddings` for the pass's tokens. Returns the tokens to give the model."""
        rows: list[int] = []
        features, before = [], 0
        for extent in self._extents:
            for image, in_span, in_image in extent.overlaps():
                assert extent.images is not None
                rows += range(before + in_span.start, before + in_span.stop)
                features.append(extent.images.features[image][in_image])
            before += extent.end - extent.start
        flat, at = tokens.flatten(), mx.array(rows)
        flat[at] = self.splicing.pad_token
        embedded = self.splicing.embed(flat)
        embedded[at] = mx.concatenate(features).astype(embedded.dtype)
        self.embeddings = embedded.reshape(*tokens.shape, -1)
        return flat.reshape(tokens.shape)

    def turn(self, x: mx.array) -> mx.array:
        """Takes queries or keys that the model has rotated as if they were text to M-RoPE.

        Rotations add up, so each row is turned by the difference. This leaves the model's own
        rotation, and any kernel that has it fused in, as it is.
        """
        return x if self.splicing.frequencies is None else rotate(x, *self._corrections)

    def window_mask(self, index: int, length: int, window: int) -> mx.array | None:
        """What that span's rows see of `length` keys that end with their own, if not causal."""
        extent = self._extents[index]
        overlaps = list(extent.overlaps())
        if not overlaps or extent.end - extent.start == 1:
            return None
        rows = np.arange(length - (extent.end - extent.start), length)
        last = rows.copy()
        for _, in_span, _ in overlaps:
            last[in_span] = rows[in_span.stop - 1]
        keys = mx.arange(length)
        return (keys <= mx.array(last)[:, None]) & (keys > mx.array(rows)[:, None] - window)

    @cached_property
    def _corrections(self) -> tuple[mx.array, mx.array]:
        parts = []
        for extent in self._extents:
            steps = np.zeros((extent.end - extent.start, 3))
            for image, in_span, in_image in extent.overlaps():
                assert extent.images is not None
                rows = np.arange(in_image.start, in_image.stop)
                places = np.stack([0 * rows, *np.divmod(rows, image.grid[1])], axis=1)
                shifts = [extent.images.shift(at) for at in (extent.start, image.start, image.end)]
                steps[in_span] = places - rows[:, None] + shifts[1] - shifts[0]
                steps[in_span.stop :] = shifts[2] - shifts[0]
            parts.append(steps)
        assert self.splicing.frequencies is not None
        angles = np.concatenate(parts) @ self.splicing.frequencies
        return cos_and_sin(angles[:, None, None] if self._packed else angles)


def cos_and_sin(angles: NDArray[np.floating]) -> tuple[mx.array, mx.array]:
    return mx.array(np.cos(angles), mx.float32), mx.array(np.sin(angles), mx.float32)


def rotate(x: mx.array, cos: mx.array, sin: mx.array) -> mx.array:
    """Turns features i and i + n together, where n is the last size of `cos` and `sin`."""
    pairs = cos.shape[-1]
    first, second = x[..., :pairs], x[..., pairs : 2 * pairs]
    turned = [first * cos - second * sin, second * cos + first * sin]
    return mx.concatenate([*(part.astype(x.dtype) for part in turned), x[..., 2 * pairs :]], -1)
