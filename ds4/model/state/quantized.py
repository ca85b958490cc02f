"""Keys and values held in 8 or 4 bits, and attention over them."""

import logging
from collections.abc import Sequence
from typing import Any

import mlx.core as mx
from mlx_lm.models.cache import CacheList, KVCache, QuantizedKVCache, make_prompt_cache

from ds4.errors import ModelError

log = logging.getLogger(__name__)

GROUP = 32
"""Values that share a scale and a bias."""

_MOST_QUERIES = 16
"""With more query rows, it is faster and takes less memory to unpack for MLX's fused attention."""

Packed = Sequence[mx.array]
"""Codes, scales and biases."""


class QuantizedCache:
    """Acts as a KVCache that rounds its rows, so attention of any kind can read it.

    Read that way, it unpacks every row at each step. Routed attention calls `attend`, which does
    not.
    """

    def __init__(self, bits: int) -> None:
        # A subclass would have a `bits` attribute, and models would then expect packed codes.
        self.packed: Any = QuantizedKVCache(GROUP, bits)
        self.make_mask = self.packed.make_mask

    @property
    def offset(self) -> int:
        return int(self.packed.offset)

    def update_and_fetch(self, keys: mx.array, values: mx.array) -> tuple[mx.array, mx.array]:
        packed_keys, packed_values = self.append(keys, values)
        return self._unpack(packed_keys), self._unpack(packed_values)

    def append(self, keys: mx.array, values: mx.array) -> tuple[Packed, Packed]:
        """Adds the rows, and returns all the live keys and values in packed form."""
        for size in (keys.shape[-1], values.shape[-1]):
            if size == 0 or size % GROUP:
                raise ValueError(f"it caches rows of {size} values, not a multiple of {GROUP}")
        packed_keys, packed_values = self.packed.update_and_fetch(keys, values)
        return packed_keys, packed_values

    def attend(
        self, queries: mx.array, scale: float, mask: mx.array | str | None, sinks: mx.array | None
    ) -> mx.array:
        """Attention for the latest rows' queries, [1, heads, rows, size]."""
        keys, values = self.packed.keys_and_values()
        _, heads, rows, size = queries.shape
        if rows > _MOST_QUERIES:
            return mx.fast.scaled_dot_product_attention(
                queries,
                self._unpack(keys),
                self._unpack(values),
                scale=scale,
                mask=mask,
                sinks=sinks,
            )
        # Heads that share their keys go in as more rows of one product.
        shared, length = keys[0].shape[1], self.offset
        form = {"group_size": GROUP, "bits": self.packed.bits}
        scores = mx.quantized_matmul((queries * scale).reshape(1, shared, -1, size), *keys, **form)
        scores = scores.reshape(1, heads, rows, length)
        if isinstance(mask, str):
            mask = mx.arange(length - rows, length)[:, None] >= mx.arange(length)
        if mask is not None:
            scores = mx.where(mask, scores, -mx.inf)
        if sinks is not None:
            idle = mx.broadcast_to(sinks.astype(scores.dtype)[:, None, None], (1, heads, rows, 1))
            scores = mx.concatenate([scores, idle], axis=-1)
        weights = mx.softmax(scores, axis=-1, precise=True)[..., :length]
        weights, (codes, scales, biases) = weights.reshape(1, shared, -1, length), values
        output = mx.quantized_matmul(weights, codes, scales, biases, transpose=False, **form)
        return output.reshape(1, heads, rows, -1)

    def _unpack(self, rows: Packed) -> mx.array:
        codes, scales, biases = rows
        return mx.dequantize(codes, scales, biases, GROUP, self.packed.bits)


def quantize_caches(model: Any, bits: int, name: str) -> None:
    """From now on the model makes its growing caches quantized. Windows and state stay as is."""
    stock = getattr(model, "make_cache", None) or (lambda: [KVCache() for _ in model.layers])
    if not any(map(_grows, stock())):
        log.warning("--kv-bits changes nothing for %s, which caches no row for each token", name)
        return
    model.make_cache = lambda: [_quantized(cache, KVCache, bits) for cache in stock()]
    try:
        # Building the graph shows every misfit, so nothing is evaluated.
        model(mx.array([[0, 0]]), cache=make_prompt_cache(model))
    except Exception as error:
        cause = str(error) if isinstance(error, ValueError) else "it reads its cache directly"
        raise ModelError(f"--kv-bits cannot be used with {name}: {cause}; leave it out") from error


def finely_quantized(empty: Sequence[Any]) -> list[Any]:
    """Returns these caches, with each quantized one replaced by an 8-bit one."""
    return [_quantized(cache, QuantizedCache, 8) for cache in empty]


def _grows(cache: Any) -> bool:
    return any(map(_grows, cache.caches)) if type(cache) is CacheList else type(cache) is KVCache


def _quantized(cache: Any, kind: type, bits: int) -> Any:
    if type(cache) is CacheList:
        return CacheList(*(_quantized(part, kind, bits) for part in cache.caches))
    return QuantizedCache(bits) if type(cache) is kind else cache
