"""Ragged decode attention: sequences of unequal length, each in buffers of its own."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import mlx.core as mx

from ds4.metal.library import SIMD, Library, ceil_div

SIZES = (32, 64, 128, 256)
SLOTS = 8
"""Sequences in a launch. Each takes two of Metal's 31 buffers."""

_THREADS = 128
_SIMD_GROUPS = 2048
"""How many a launch aims for: enough to hide memory latency on the largest chips."""
_LEAST_KEYS = 32
_MOST_SPLITS = 256

_KEYS = [f"keys{slot}" for slot in range(SLOTS)]
_VALUES = [f"values{slot}" for slot in range(SLOTS)]
_INPUTS = ["queries", "plan", "scale", *_KEYS, *_VALUES]
_MACROS = {"KEYS": ", ".join(_KEYS), "VALUES": ", ".join(_VALUES)}


class Extent(NamedTuple):
    """A sequence's query rows are the last `rows` of its `length` keys, and each sees `window`."""

    rows: int
    length: int
    window: int
    capacity: int


class _Plan(NamedTuple):
    tasks: mx.array
    all_splits: int
    most_splits: int


def attend(
    library: Library,
    queries: mx.array,
    keys: Sequence[mx.array],
    values: Sequence[mx.array],
    extents: tuple[Extent, ...],
    scale: float,
    sinks: mx.array | None,
) -> mx.array:
    """Two launches for up to SLOTS sequences, whose buffers are [1, kv heads, capacity, size].

    The queries of all of them are packed as [rows, heads, 1, size].
    """
    rows, heads, _, size = queries.shape
    kv_heads = keys[0].shape[1]
    share = _heads_sharing_a_load(heads // kv_heads, size)
    plan = _plan(extents, heads // share)
    shape = [("T", queries.dtype), ("SIZE", size), ("HEADS", heads)]
    # Idle slots repeat a buffer, so that one compiled kernel serves every batch size.
    idle = [keys[0]] * (SLOTS - len(keys))
    (partials,) = library.kernel("attend_split", _INPUTS, ["partials"], _MACROS)(
        inputs=[queries, plan.tasks, _scalar(scale), *keys, *idle, *values, *idle],
        template=[*shape, ("KV_HEADS", kv_heads), ("SHARE", share), ("SLOTS", SLOTS)],
        grid=(plan.most_splits * SIMD, heads // share, rows),
        threadgroup=(_THREADS, 1, 1),
        output_shapes=[(plan.all_splits, heads, size + 4)],
        output_dtypes=[mx.float32],
    )
    return library.kernel("attend_merge", ["partials", "plan", "sinks"], ["out"])(
        inputs=[partials, plan.tasks, plan.tasks if sinks is None else sinks],
        template=[*shape, ("SINKS", sinks is not None), ("THREADS", _THREADS)],
        grid=(_THREADS, heads, rows),
        threadgroup=(_THREADS, 1, 1),
        output_shapes=[queries.shape],
        output_dtypes=[queries.dtype],
    )[0]


def _heads_sharing_a_load(group: int, size: int) -> int:
    """The whole GQA group, unless its queries and sums would overflow a thread's registers."""
    share = min(group, 8 if size <= 128 else 4)
    while group % share:
        share -= 1
    return share


@functools.lru_cache(maxsize=16)
def _plan(extents: tuple[Extent, ...], head_groups: int) -> _Plan:
    """Cut every row's keys into splits of about equal work. The layers of a step share a plan."""
    rows = [
        (slot, extent.capacity, max(0, end - extent.window), end)
        for slot, extent in enumerate(extents)
        for end in range(extent.length - extent.rows + 1, extent.length + 1)
    ]
    even = ceil_div(head_groups * sum(end - begin for *_, begin, end in rows), _SIMD_GROUPS)
    tasks, all_splits, most_splits = [], 0, 0
    for slot, capacity, begin, end in rows:
        wanted = max(even, ceil_div(end - begin, _MOST_SPLITS))
        step = ceil_div(wanted, _LEAST_KEYS) * _LEAST_KEYS
        splits = ceil_div(end - begin, step)
        tasks.append([slot, capacity, begin, end, step, all_splits, splits, 0])
        all_splits += splits
        most_splits = max(most_splits, splits)
    return _Plan(mx.array(tasks, mx.int32), all_splits, most_splits)


@functools.lru_cache(maxsize=16)
def _scalar(value: float) -> mx.array:
    return mx.array(value, mx.float32)
