"""The reference op of `Ops.attend_whole`: one stock attention call on a padded batch."""

from collections.abc import Sequence
from typing import Any

import mlx.core as mx
import numpy as np


def reference(
    queries: mx.array,
    keys: mx.array,
    values: mx.array,
    lengths: Sequence[int],
    scale: float,
    causal: bool,
    reach: int | None,
) -> mx.array:
    longest, counts = max(lengths), np.array(lengths)[:, None]
    places = np.arange(longest)
    real: Any = places < counts
    padded = not real.all()
    if padded:
        rows = mx.array(counts.cumsum()[:, None] - counts + np.minimum(places, counts - 1))
        batch = [x[rows] for x in (queries, keys, values)]
    else:
        batch = [mx.unflatten(x, 0, (-1, longest)) for x in (queries, keys, values)]

    # Padding comes last, so a causal row never sees it.
    mask: mx.array | str | None = "causal" if causal else None
    if reach is not None and reach < longest - 1:
        age = mx.arange(longest)[:, None] - mx.arange(longest)
        near = (age <= reach) & (age >= (0 if causal else -reach))
        # A row of padding sees its own key, since a row that sees none may give NaN.
        mask = (near & mx.array(real)[:, None, None]) | (age == 0)
    elif padded and not causal:
        mask = mx.array(real)[:, None, None]
    q, k, v = (x.swapaxes(1, 2) for x in batch)
    attended = mx.fast.scaled_dot_product_attention(q, k, v, scale=scale, mask=mask)
    attended = attended.swapaxes(1, 2).flatten(0, 1)
    return attended[mx.array(np.flatnonzero(real))] if padded else attended
