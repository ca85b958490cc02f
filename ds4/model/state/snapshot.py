"""Turns a cache's rows and marks into named NumPy arrays, which any thread may hold, and back."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from ds4.kernels.ops import Ops
from ds4.kernels.reference_8bit import Rows8
from ds4.model.state.cache import Mark, SequenceCache
from ds4.model.state.layer_state import Opaque, Rows, State, arrays_in


@dataclass
class Snapshot:
    """Some layers' rows, or some layers' state."""

    layers: list[Any] = field(default_factory=list)
    """JSON. Each layer is nested lists of numbers, nulls and {"array": name, "dtype": name}."""
    arrays: dict[str, NDArray[Any]] = field(default_factory=dict)


class Snapshots:
    """Converts caches that are laid out like `sample`. Call it on the MLX thread."""

    def __init__(self, sample: SequenceCache, ops: Ops, lossy: bool) -> None:
        """The sample must have seen a token. With `lossy`, floating-point rows keep 8 bits."""
        self._ops = ops
        self._dtypes = [_lossy_dtype(part) if lossy else None for part in sample.growing]
        self._strides = [part.stride for part in sample.growing]
        self.footprint = sample.footprint()
        self.states = len(sample.stateful)
        self.layout = {
            "lossy": lossy,
            "rows": [[part.stride, *map(_row_type, part.arrays())] for part in sample.growing],
            "states": [
                [part.rows, *(_name(array.dtype) for array in part.arrays())]
                for part in sample.stateful
            ],
        }
        self.bytes_per_token = sum(
            array.nbytes / part.stride
            for part, dtype in zip(sample.growing, self._dtypes, strict=True)
            for array in arrays_in(self._pack(part, dtype, 0, 1))
        )

    def rows(self, cache: SequenceCache, start: int, end: int) -> Snapshot:
        layers = [
            self._pack(part, dtype, part.rows_at(start), part.rows_at(end) - part.rows_at(start))
            for part, dtype in zip(cache.growing, self._dtypes, strict=True)
        ]
        return _to_host(layers, 0)

    def join_rows(self, snapshots: Sequence[Snapshot], bounds: Sequence[int]) -> Snapshot:
        """Joins the rows that each has between its two bounds, and empties it. Needs no MLX."""
        joined = Snapshot(snapshots[0].layers)
        for name in list(snapshots[0].arrays):
            stride = self._strides[int(name.partition(".")[0])]
            counts = (end // stride - start // stride for start, end in pairwise(bounds))
            parts = zip(snapshots, counts, strict=True)
            joined.arrays[name] = np.concatenate(
                [snapshot.arrays.pop(name)[:, :, :count] for snapshot, count in parts], axis=2
            )
        return joined

    def state(self, cache: SequenceCache, position: int, first: int, nbytes: int) -> Snapshot:
        """The stateful layers at a resumable position, from layer `first` until `nbytes` is met."""
        mark = cache.marks.get(position)
        states: list[State] = []
        for layer in range(first, self.states):
            states.append(mark.states[layer] if mark else cache.stateful[layer].snapshot())
            nbytes -= sum(array.nbytes for array in arrays_in(states[-1]))
            if nbytes <= 0:
                break
        return _to_host(states, first)

    def restore(
        self,
        cache: SequenceCache,
        position: int,
        rows: Snapshot,
        states: Sequence[Snapshot],
    ) -> Iterator[None]:
        """Bring a new cache to `position`, a layer at a time. Empties the snapshots as it goes."""
        for part, dtype, layer in zip(cache.growing, self._dtypes, rows.layers, strict=True):
            if buffers := _from_host(layer, rows):
                if dtype is not None:
                    keys, values = (Rows8(*buffer) for buffer in buffers)
                    buffers = self._ops.restore_8bit(keys, values, keys.codes.shape[2], dtype)
                part.fill(*buffers)
                mx.eval(part.arrays())
            yield
        restored = []
        for snapshot in states:
            for layer in snapshot.layers:
                restored.append(_from_host(layer, snapshot))
                yield
        mark = Mark(position, tuple(restored))
        cache.rewind(mark)
        cache.keep(mark)
        mx.async_eval(cache.arrays())

    def _pack(self, part: Rows, dtype: mx.Dtype | None, first: int, count: int) -> list[Any]:
        pack = self._ops.pack if dtype is None else self._ops.pack_8bit
        buffers = part.arrays()
        pairs = zip(buffers[::2], buffers[1::2], strict=True)
        return [packed for pair in pairs for packed in pack(*pair, first, count)]


def unknown_kind(cache: SequenceCache) -> str | None:
    """The name of a layer cache that cannot be turned into arrays, if there is one."""
    opaque = (type(part.cache).__name__ for part in cache.stateful if isinstance(part, Opaque))
    return next(opaque, None)


def _lossy_dtype(part: Rows) -> mx.Dtype | None:
    """What 8-bit rows are restored to. None for rows that have no 8-bit form."""
    dtypes = {buffer.dtype for buffer in part.arrays()}
    return None if part.quantized or len(dtypes) != 1 else dtypes.pop()


def _row_type(buffer: mx.array) -> list[Any]:
    return [_name(buffer.dtype), buffer.shape[1], buffer.shape[3]]


def _name(dtype: mx.Dtype) -> str:
    return str(dtype).removeprefix("mlx.core.")


def _to_host(layers: Sequence[Any], first: int) -> Snapshot:
    named: dict[str, mx.array] = {}

    def describe(value: Any, name: str) -> Any:
        if isinstance(value, list | tuple):
            return [describe(item, f"{name}.{index}") for index, item in enumerate(value)]
        if not isinstance(value, mx.array):
            return value
        # NumPy has no bfloat16.
        named[name] = value.view(mx.uint16) if value.dtype == mx.bfloat16 else value
        return {"array": name, "dtype": _name(value.dtype)}

    described = [describe(layer, str(index)) for index, layer in enumerate(layers, first)]
    mx.eval(named)
    return Snapshot(described, {name: np.array(array, order="C") for name, array in named.items()})


def _from_host(value: Any, snapshot: Snapshot) -> Any:
    if isinstance(value, list):
        return tuple(_from_host(item, snapshot) for item in value)
    if not isinstance(value, dict):
        return value
    array = mx.array(snapshot.arrays.pop(value["array"]))
    return array.view(mx.bfloat16) if value["dtype"] == "bfloat16" else array
