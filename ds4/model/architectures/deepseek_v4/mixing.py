"""One sequence's attention over its window and its compressed rows.

All heads share one row per token, which is both key and value. Queries are [tokens, heads, size].
"""

from dataclasses import dataclass
from typing import NamedTuple

import mlx.core as mx

from ds4.model.architectures.deepseek_v4.fusion import fused

_MOST_QUERIES = 128
_MOST_SCORES = 1 << 25
"""Queries run in blocks of about this many scores, which bounds memory at any context."""


@dataclass(frozen=True, slots=True)
class Search:
    """What the indexer needs to pick `count` compressed rows for each token."""

    queries: mx.array
    head_weights: mx.array
    """[tokens, 1, heads]"""
    keys: mx.array
    count: int


@dataclass(frozen=True, slots=True)
class Compressed:
    rows: mx.array
    """The whole buffer, [capacity, size]."""
    stride: int
    search: Search | None


class _Visible(NamedTuple):
    rows: mx.array
    """[count, size], or [tokens, count, size] if each token has its own."""
    mask: mx.array | None
    """[tokens, count]"""


def attend(
    queries: mx.array,
    position: int,
    recent: mx.array,
    window: int,
    compressed: Compressed | None,
    sinks: mx.array,
) -> mx.array:
    """`position` is the first query's. `recent` has the window's rows up to the last query.

    They are in order, except that for a single query they may be the cache's ring buffer.
    """
    total, heads, _ = queries.shape
    earlier = recent.shape[0] - total
    reach = window + (0 if compressed is None else (position + total) // compressed.stride)
    step = min(max(_MOST_SCORES // (heads * reach), 1), _MOST_QUERIES)
    outputs: list[mx.array] = []
    for start in range(0, total, step):
        block = slice(start, min(start + step, total))
        visible = [_in_window(recent, earlier + block.start, earlier + block.stop, window)]
        if compressed and position + block.stop >= compressed.stride:
            visible.append(_in_compressed(compressed, position, block, outputs[-1:]))
        outputs.append(_softmax_over(_after(queries[block], outputs[-1:]), visible, sinks))
    return mx.concatenate(outputs) if len(outputs) > 1 else outputs[0]


def _after(array: mx.array, previous: list[mx.array]) -> mx.array:
    """Makes `array` wait for the previous block, or MLX might hold all blocks' scores at once."""
    return mx.depends([array], previous)[0] if previous else array


def _in_window(recent: mx.array, start: int, end: int, window: int) -> _Visible:
    oldest = max(start - window + 1, 0)
    if end - start == 1:
        return _Visible(recent[oldest:end], None)
    age = mx.arange(start, end)[:, None] - mx.arange(oldest, end)
    return _Visible(recent[oldest:end], (age >= 0) & (age < window))


def _in_compressed(
    compressed: Compressed, position: int, block: slice, previous: list[mx.array]
) -> _Visible:
    start, end = position + block.start, position + block.stop
    count, search = end // compressed.stride, compressed.search
    mask = None
    if (start + 1) // compressed.stride < count:
        mask = mx.arange(count) < (mx.arange(start + 1, end + 1) // compressed.stride)[:, None]
    if search is None or count <= search.count:
        return _Visible(compressed.rows[:count], mask)
    matches = _after(search.queries[block], previous) @ search.keys[:count].T
    scores = (search.head_weights[block] @ _rectified(matches)).squeeze(1)
    if mask is not None:
        scores = mx.where(mask, scores, -mx.inf)
    # With negated scores the earliest row wins a tie, however many rows there are.
    chosen = mx.argpartition(-scores, search.count - 1)[:, : search.count]
    return _Visible(
        compressed.rows[chosen], None if mask is None else mx.take_along_axis(mask, chosen, axis=1)
    )


@fused
def _rectified(matches: mx.array) -> mx.array:
    return mx.maximum(matches, 0).astype(mx.float32)


def _softmax_over(queries: mx.array, visible: list[_Visible], sinks: mx.array) -> mx.array:
    """One softmax over several sets of rows. Concatenating the rows would copy the cache."""
    scores = []
    for rows, mask in visible:
        part = queries @ rows.swapaxes(-1, -2)
        scores.append(part if mask is None else mx.where(mask[:, None], part, -mx.inf))
    sink_scores = mx.broadcast_to(sinks[:, None], (*queries.shape[:2], 1))
    weights = mx.softmax(mx.concatenate([*scores, sink_scores], axis=-1), axis=-1, precise=True)
    output, start = None, 0
    for rows, _ in visible:
        share = weights[..., start : start + rows.shape[-2]] @ rows
        output, start = share if output is None else output + share, start + rows.shape[-2]
    assert output is not None
    return output
