"""One sequence's share of a packed attention call."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import accumulate
from typing import Any

import mlx.core as mx
import numpy as np

from ds4.kernels.layers import DECODE_ROWS


# Not frozen, because a step makes one for each sequence and layer, and that would slow it.
@dataclass(slots=True)
class Segment:
    """Its query rows belong to the last `rows` of the `length` live keys, and attend causally.

    A ring buffer comes with one row and no window. That row sees every key, in any order.
    """

    rows: int
    keys: mx.array
    """The whole buffer, [1, kv_heads, capacity, size]. Rows past `length` are junk."""
    values: mx.array
    length: int
    window: int | None = None
    """How many keys a row sees, its own included."""

    def visible(self) -> tuple[mx.array, mx.array, mx.array | str | None]:
        """Returns views of the keys and values that any row sees, and a mask for stock attention.

        A single row never needs a mask.
        """
        rows, window, end = self.rows, self.window, self.length
        start = 0
        mask: mx.array | str | None = "causal" if rows > 1 else None
        if window is not None and end > window:
            start = max(0, end - rows + 1 - window)
            if rows > 1:
                shape = rows, end - start, window
                mask = _short_band(*shape) if rows <= DECODE_ROWS else _band(mx, *shape)
        return self.keys[:, :, start:end], self.values[:, :, start:end], mask


def split_rows(rows: mx.array, counts: Sequence[int]) -> Sequence[mx.array]:
    """Returns each sequence's [1, heads, count, size], from one such or [rows, heads, 1, size]."""
    if rows.shape[0] == 1:
        return [rows]
    if rows.shape[0] == len(counts):
        return list(mx.split(rows, len(counts)))
    parts = mx.split(rows, list(accumulate(counts[:-1]))) if len(counts) > 1 else [rows]
    return [part.swapaxes(0, 2) for part in parts]


@lru_cache(maxsize=32)
def _short_band(rows: int, length: int, window: int) -> mx.array:
    """Built on the host, so it takes no launch, and serves every layer, step and thread."""
    return mx.array(_band(np, rows, length, window))


def _band(library: Any, rows: int, length: int, window: int) -> Any:
    age = library.arange(length - rows, length)[:, None] - library.arange(length)
    return (age >= 0) & (age < window)
