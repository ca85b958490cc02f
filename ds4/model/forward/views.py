"""What an unmodified mlx-lm model is handed in place of its caches during a packed pass.

Tokens are packed as [rows, 1], so everything that treats tokens apart runs once for all
sequences. Only the mixing of tokens runs per sequence, on each sequence's own stock cache.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any

import mlx.core as mx
from mlx_lm.models.cache import CacheList, KVCache, RotatingKVCache

from ds4.kernels.ops import Ops
from ds4.kernels.segment import Segment
from ds4.model.forward.images import Extent, ImagePass
from ds4.model.forward.span import Span
from ds4.model.state.layer_state import StatesAtStops
from ds4.model.state.quantized import QuantizedCache


class Batch:
    """The layout of one pass. A lone chain keeps the stock layout, [1, rows]."""

    def __init__(self, spans: Sequence[Span], ops: Ops, routes: bool) -> None:
        self.spans = spans
        self.ops = ops
        self.routes = routes
        self.branches = any(span.parents for span in spans)
        self.packed = len(spans) > 1 or self.branches
        self.bounds = list(pairwise(accumulate((len(span) for span in spans), initial=0)))
        self.counts = [end - start for start, end in self.bounds]
        self.offset = self.rope_offset = self._offset([span.cache.length for span in spans])
        self.images: ImagePass | None = None
        self.is_plain = True
        """False if images change the rows' positions or what they see, which takes views."""
        if any(span.images for span in spans):
            self._place_images()
        self.captured: dict[int, StatesAtStops] = {}
        """A recurrent layer's state at each of its span's stops, by the id of its cache."""
        self._tree_masks: dict[tuple[int, int | None], mx.array] = {}

    def _offset(self, starts: list[int]) -> int | mx.array:
        if not self.packed:
            return starts[0]
        pairs = zip(starts, self.spans, strict=True)
        return mx.array([start + depth for start, span in pairs for depth in span.depths()])

    def _place_images(self) -> None:
        spans = self.spans
        if any(span.shift for span in spans):
            self.rope_offset = self._offset([span.cache.length + span.shift for span in spans])
            self.is_plain = False
        extents = [Extent(s.images, s.cache.length, s.cache.length + len(s)) for s in spans]
        for extent in extents:
            if extent.images and extent.images.within(extent.start, extent.end):
                splicing = extent.images.splicing
                self.images = ImagePass(splicing, extents, self.packed)
                self.is_plain &= splicing.frequencies is None and not splicing.bidirectional
                break

    def turn(self, x: mx.array) -> mx.array:
        """Corrects queries or keys, rotated from `rope_offset` on, for images in the pass."""
        return self.images.turn(x) if self.images else x

    def tree_mask(self, index: int, window: int | None) -> mx.array:
        """Lets each row of that span see the cache, its ancestors and itself."""
        if (index, window) not in self._tree_masks:
            span = self.spans[index]
            before, depths = span.cache.length, mx.array(list(span.depths()))
            own = [[row in lineage for row in range(len(span))] for lineage in span.lineages()]
            mask = mx.concatenate([mx.ones((len(span), before), mx.bool_), mx.array(own)], axis=1)
            if window is not None:
                mask &= depths[:, None] - mx.concatenate([mx.arange(-before, 0), depths]) < window
            self._tree_masks[index, window] = mask
        return self._tree_masks[index, window]

    def views(self) -> list["LayerView | None"]:
        layers = zip(*(span.cache.layers for span in self.spans), strict=True)
        return [None if caches[0] is None else LayerView(self, caches) for caches in layers]

    def split(self, packed: mx.array, axis: int) -> list[mx.array]:
        """Each span's rows, moved from the batch axis to the sequence axis `axis`."""
        if not self.packed:
            return [packed]
        cuts = [start for start, _ in self.bounds[1:]]
        parts = mx.split(packed, cuts) if cuts else [packed]
        return [part if part.shape[0] == 1 else part.swapaxes(0, axis) for part in parts]

    def join(self, parts: Sequence[mx.array], axis: int = 1) -> mx.array:
        """The inverse of `split`."""
        return mx.concatenate(list(parts), axis).swapaxes(0, axis) if self.packed else parts[0]


@dataclass(frozen=True, slots=True)
class Masks:
    """Stands in for a mask. A model that computes with its mask fails on it, and is not packed."""

    each: list[Any]
    window: int | None


@dataclass(frozen=True, slots=True)
class Routed:
    """Stands in for keys on their way from the cache to the attention function."""

    batch: Batch
    buffers: list[tuple[mx.array, mx.array, int]]
    """Each span's whole key and value buffers, and how many of their rows are live."""
    ring: int | None
    """The size of the caches' rings, if they are sliding windows."""

    def attend(
        self, queries: mx.array, scale: float, masks: Masks, sinks: mx.array | None
    ) -> mx.array:
        window = masks.window or self.ring
        if self.ring and window != self.ring:
            raise NotImplementedError("a window that is not the size of its ring")
        segments = [
            Segment(rows, keys, values, length, None if self.ring and rows == 1 else window)
            for rows, (keys, values, length) in zip(self.batch.counts, self.buffers, strict=True)
        ]
        batch, images = self.batch, self.batch.images
        queries = images.turn(queries) if images else queries
        looks_ahead = images and window and images.splicing.bidirectional
        if not (looks_ahead or batch.branches):
            return batch.ops.attend(queries, segments, scale, sinks)
        outputs = []
        for index, (own, segment) in enumerate(zip(batch.split(queries, 2), segments, strict=True)):
            mask = None
            if images and window and looks_ahead:
                mask = images.window_mask(index, segment.length, window)
            if mask is not None:
                # Our kernels never look ahead of a row, so this is stock attention.
                keys, values = (x[..., : segment.length, :] for x in (segment.keys, segment.values))
                attention = mx.fast.scaled_dot_product_attention
                outputs.append(attention(own, keys, values, scale=scale, mask=mask))
            elif batch.spans[index].parents is not None:
                mask = batch.tree_mask(index, segment.window)
                outputs.append(batch.ops.attend_masked(own, segment, mask, scale, sinks))
            else:
                outputs.append(batch.ops.attend(own, [segment], scale, sinks))
        return batch.join(outputs, 2)


@dataclass(frozen=True, slots=True)
class RoutedQuantized:
    """Stands in for the keys of quantized caches, each of which attends over its own codes."""

    batch: Batch
    caches: Sequence[QuantizedCache]

    def attend(
        self, queries: mx.array, scale: float, masks: Masks, sinks: mx.array | None
    ) -> mx.array:
        batch, outputs = self.batch, []
        for index, own in enumerate(batch.split(batch.turn(queries), 2)):
            is_tree = batch.spans[index].parents is not None
            mask = batch.tree_mask(index, masks.window) if is_tree else masks.each[index]
            outputs.append(self.caches[index].attend(own, scale, mask, sinks))
        return batch.join(outputs, 2)


class LayerView:
    """One layer's caches, one for each span."""

    __slots__ = ("batch", "caches", "offset", "routed")
    # Without this, `__getitem__` would make a view iterable.
    __iter__ = None

    def __init__(self, batch: Batch, caches: Sequence[Any]) -> None:
        self.batch = batch
        self.caches = caches
        self.offset = batch.rope_offset
        kind = type(caches[0])
        self.routed = batch.routes and (
            kind in (KVCache, QuantizedCache) or (kind is RotatingKVCache and caches[0].keep == 0)
        )
        """Whether the layer's projections stay batched, with only attention run per sequence."""

    def __getitem__(self, index: int) -> "LayerView":
        if not isinstance(self.caches[0], CacheList):
            raise NotImplementedError("recurrent state used outside its mixer")
        return LayerView(self.batch, [cache[index] for cache in self.caches])

    def make_mask(self, _rows: int, **options: Any) -> Masks:
        pairs = zip(self.caches, self.batch.spans, strict=True)
        each = [cache.make_mask(len(span), **options) for cache, span in pairs]
        return Masks(each, options.get("window_size"))

    def update_and_fetch(
        self, keys: mx.array, values: mx.array
    ) -> tuple[Routed | RoutedQuantized, None]:
        if not self.routed:
            raise NotImplementedError("a cache updated outside its mixer")
        if self.batch.images:
            keys = self.batch.turn(keys)
        starts = list(map(_free_row, self.caches, self.batch.counts))
        if min(starts) >= 0:
            return self._append(keys, values, starts), None
        split = self.batch.split
        if type(self.caches[0]) is QuantizedCache:
            for cache, *own in zip(self.caches, split(keys, 2), split(values, 2), strict=True):
                cache.append(*own)
            return RoutedQuantized(self.batch, self.caches), None
        buffers = []
        for cache, *own in zip(self.caches, split(keys, 2), split(values, 2), strict=True):
            live, _ = cache.update_and_fetch(*own)
            buffers.append((cache.keys, cache.values, live.shape[2]))
        return Routed(self.batch, buffers, getattr(self.caches[0], "max_size", None)), None

    def _append(self, keys: mx.array, values: mx.array, starts: list[int]) -> Routed:
        """Does what each stock cache would do, in two ops for the whole batch."""
        caches, counts, ops = self.caches, self.batch.counts, self.batch.ops
        ops.write_rows(keys, [cache.keys for cache in caches], starts, counts)
        ops.write_rows(values, [cache.values for cache in caches], starts, counts)
        ring = getattr(caches[0], "max_size", None)
        buffers = []
        for cache, start, count in zip(caches, starts, counts, strict=True):
            length = cache.offset = cache.offset + count
            if ring:
                cache._idx, length = start + count, min(length, ring)
            buffers.append((cache.keys, cache.values, length))
        return Routed(self.batch, buffers, ring)


def _free_row(cache: Any, rows: int) -> int:
    """Where `rows` new rows go in the cache's buffers, or -1 if those must be remade first."""
    if type(cache) is QuantizedCache or cache.keys is None:
        return -1
    capacity = cache.keys.shape[2]
    if type(cache) is KVCache:
        return int(cache.offset) if cache.offset + rows <= capacity else -1
    # A ring takes one row in place. After several at once it is too long, and must be trimmed.
    if rows == 1 and (capacity == cache.max_size or cache.offset < capacity < cache.max_size):
        return int(cache._idx % cache.max_size)
    return -1
