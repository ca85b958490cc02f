"""Qwen3.5's linear-attention layer for a packed pass.

Three quarters of that family's layers are of this kind. Calling the stock layer per sequence
would read their weights once per sequence, and could not give the state inside a span.
"""

from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models.gated_delta import compute_g, normalize_qk

from ds4.model.forward.views import LayerView


def mix(layer: Any, hidden: mx.array, view: LayerView) -> mx.array:
    batch = view.batch
    taps = layer.conv_kernel_size - 1
    histories = []
    for cache, projected in zip(
        view.caches, batch.split(layer.in_proj_qkv(hidden), 1), strict=True
    ):
        if cache[0] is None:
            cache[0] = mx.zeros((1, taps, layer.conv_dim), hidden.dtype)
            cache[1] = mx.zeros((1, layer.num_v_heads, layer.head_v_dim, layer.head_k_dim))
        histories.append(mx.concatenate([cache[0], projected], axis=1))

    convolved = nn.silu(batch.join([layer.conv1d(history) for history in histories]))
    q, k, v = mx.split(convolved, [layer.key_dim, 2 * layer.key_dim], axis=-1)
    q, k = (mx.unflatten(x, -1, (-1, layer.head_k_dim)) for x in (q, k))
    q, k = normalize_qk(q, k, inv_scale=layer.head_k_dim**-0.5, eps=1e-6)
    v = mx.unflatten(v, -1, (-1, layer.head_v_dim))
    decay = compute_g(layer.A_log, layer.in_proj_a(hidden), layer.dt_bias)
    beta = mx.sigmoid(layer.in_proj_b(hidden))

    outputs = []
    inputs = zip(*(batch.split(x, 1) for x in (q, k, v, decay, beta)), strict=True)
    for span, cache, history, own in zip(batch.spans, view.caches, histories, inputs, strict=True):
        stops = sorted({*span.stops, len(span)})
        output, states = batch.ops.gated_delta(*own, cache[1], stops)  # type: ignore[call-arg]
        captured = [
            (mx.contiguous(history[:, stop : stop + taps]), state)
            for stop, state in zip(stops, states, strict=True)
        ]
        cache[0], cache[1] = captured[-1]
        batch.captured[id(cache)] = list(captured)
        outputs.append(output)

    gate = mx.unflatten(layer.in_proj_z(hidden), -1, (-1, layer.head_v_dim))
    mixed: mx.array = layer.out_proj(layer.norm(batch.join(outputs), gate).flatten(-2))
    if layer.sharding_group is not None:
        return mx.distributed.all_sum(mixed, group=layer.sharding_group)
    return mixed
