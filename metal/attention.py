"""Ragged decode attention: sequences of unequal length, each in buffers of its own."""

import functools
from collections.abc import Sequence
from itertools import chain
from typing import NamedTuple

import mlx.core as mx

from ds4.metal.library import SIMD, Library, ceil_div, scalar

SIZES = (32, 64, 128, 256)
SLOTS = 8
"""Sequences in a launch of attend_split. Each takes two of Metal's 31 buffers."""
GROUPS = 4
"""Launches of attend_split whose results one launch of attend_merge folds."""

_THREADS = 128
_SIMD_GROUPS = 2048
"""How many a launch aims for: enough to hide memory latency on the largest chips."""
_LEAST_KEYS = 32
_MOST_SPLITS = 256

_KEYS = [f"keys{slot}" for slot in range(SLOTS)]
_VALUES = [f"values{slot}" for slot in range(SLOTS)]
_INPUTS = ["queries", "plan", "scale", *_KEYS, *_VALUES]
_PARTIALS = [f"partials{group}" for group in range(GROUPS)]
_MACROS = {"KEYS": ", ".join(_KEYS), "VALUES": ", ".join(_VALUES), "PARTIALS": ", ".join(_PARTIALS)}


class Extent(NamedTuple):
    """A sequence's query rows are the last `rows` of its `length` keys, and each sees `window`."""

    rows: int
    length: int
    window: int
    capacity: int


class _Launch(NamedTuple):
    rows: slice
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
    """One launch for each SLOTS sequences and one more, for up to GROUPS * SLOTS sequences.

    Their buffers are [1, kv heads, capacity, size], and their queries [rows, heads, 1, size].
    """
    rows, heads, _, size = queries.shape
    kv_heads = keys[0].shape[1]
    share = _heads_sharing_a_load(heads // kv_heads, size)
    launches, tasks = _plan(extents, heads // share)
    shape = [("T", queries.dtype), ("SIZE", size), ("HEADS", heads)]
    partials = []
    for first, launch in zip(range(0, len(keys), SLOTS), launches, strict=True):
        own = queries[launch.rows] if len(launches) > 1 else queries
        buffers = (_filled(each[first : first + SLOTS], SLOTS) for each in (keys, values))
        partials += library.kernel("attend_split", _INPUTS, ["partials"], _MACROS)(
            inputs=[own, launch.tasks, scalar(scale), *chain(*buffers)],
            template=[*shape, ("KV_HEADS", kv_heads), ("SHARE", share), ("SLOTS", SLOTS)],
            grid=(launch.most_splits * SIMD, heads // share, own.shape[0]),
            threadgroup=(_THREADS, 1, 1),
            output_shapes=[(launch.all_splits, heads, size + 4)],
            output_dtypes=[mx.float32],
        )
    return library.kernel("attend_merge", [*_PARTIALS, "plan", "sinks"], ["out"], _MACROS)(
        inputs=[*_filled(partials, GROUPS), tasks, tasks if sinks is None else sinks],
        template=[*shape, ("SINKS", sinks is not None), ("THREADS", _THREADS), ("GROUPS", GROUPS)],
        grid=(_THREADS, heads, rows),
        threadgroup=(_THREADS, 1, 1),
        output_shapes=[queries.shape],
        output_dtypes=[queries.dtype],
    )[0]


def _filled(buffers: Sequence[mx.array], count: int) -> list[mx.array]:
    """Idle slots repeat a buffer, so that one compiled kernel serves every batch size."""
    return [*buffers, *[buffers[0]] * (count - len(buffers))]


def _heads_sharing_a_load(group: int, size: int) -> int:
    """The whole GQA group, unless its queries and sums would overflow a thread's registers."""
    share = min(group, 8 if size <= 128 else 4)
    while group % share:
        share -= 1
    return share


@functools.lru_cache(maxsize=16)
def _plan(extents: tuple[Extent, ...], head_groups: int) -> tuple[list[_Launch], mx.array]:
    """Returns the launches of attend_split, and all their tasks. A step's layers share a plan."""
    launches: list[_Launch] = []
    tasks: list[list[int]] = []
    for group, first in enumerate(range(0, len(extents), SLOTS)):
        own = _tasks(extents[first : first + SLOTS], head_groups, group)
        rows, splits = slice(len(tasks), len(tasks) + len(own)), [task[6] for task in own]
        launches.append(_Launch(rows, mx.array(own, mx.int32), sum(splits), max(splits)))
        tasks += own
    return launches, mx.array(tasks, mx.int32)


def _tasks(extents: Sequence[Extent], head_groups: int, group: int) -> list[list[int]]:
    """Cuts every row's keys into splits of about equal work."""
    rows = [
        (slot, extent.capacity, max(0, end - extent.window), end)
        for slot, extent in enumerate(extents)
        for end in range(extent.length - extent.rows + 1, extent.length + 1)
    ]
    even = ceil_div(head_groups * sum(end - begin for *_, begin, end in rows), _SIMD_GROUPS)
    tasks, all_splits = [], 0
    for slot, capacity, begin, end in rows:
        wanted = max(even, ceil_div(end - begin, _MOST_SPLITS))
        step = ceil_div(wanted, _LEAST_KEYS) * _LEAST_KEYS
        splits = ceil_div(end - begin, step)
        tasks.append([slot, capacity, begin, end, step, all_splits, splits, group])
        all_splits += splits
    return tasks
