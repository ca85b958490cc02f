"""Checkpoint pack and restore. Keys and values are [1, heads, rows, size], and share a launch."""

from collections.abc import Sequence

import mlx.core as mx

from ds4.metal.library import Library, integers

LOSSLESS_UNIT = 8
"""Rows of a multiple of this many floats are whole words, whatever their type."""
GROUP = 32
"""Values that share a scale in the 8-bit form."""

_WORD_BYTES = 16
_THREADGROUP = (256, 1, 1)
_QUANTIZED = ["key_codes", "key_scales", "value_codes", "value_scales"]


def copy_rows(
    library: Library, keys: mx.array, values: mx.array, first: int, count: int, capacity: int
) -> tuple[mx.array, mx.array]:
    """New buffers of `capacity` rows: `count` from row `first` on, wrapping, and then zeros."""
    _, heads, rows, _ = keys.shape
    key_words, value_words = (x.shape[3] * x.itemsize // _WORD_BYTES for x in (keys, values))
    kernel = library.kernel("copy_rows", ["keys", "values", "span"], ["new_keys", "new_values"])
    new_keys, new_values = kernel(
        inputs=[keys, values, integers(rows, first, count, capacity)],
        template=[("KEY_WORDS", key_words), ("VALUE_WORDS", value_words)],
        grid=(capacity * max(key_words, value_words), heads, 1),
        threadgroup=_THREADGROUP,
        output_shapes=[(1, heads, capacity, x.shape[3]) for x in (keys, values)],
        output_dtypes=[keys.dtype, values.dtype],
    )
    return new_keys, new_values


def pack_8bit(
    library: Library, keys: mx.array, values: mx.array, first: int, count: int
) -> list[mx.array]:
    """Key codes, key scales, value codes and value scales of `count` rows from `first` on."""
    _, heads, rows, _ = keys.shape
    sizes = keys.shape[3], values.shape[3]
    return library.kernel("pack_8bit", ["keys", "values", "span"], _QUANTIZED)(
        inputs=[keys, values, integers(rows, first, count)],
        template=[("T", keys.dtype), ("KEY_SIZE", sizes[0]), ("VALUE_SIZE", sizes[1])],
        grid=(count * max(sizes) // 4, heads, 1),
        threadgroup=_THREADGROUP,
        output_shapes=[(1, heads, count, n) for size in sizes for n in (size, size // GROUP)],
        output_dtypes=[mx.int8, mx.float32] * 2,
    )


def restore_8bit(
    library: Library, packed: Sequence[mx.array], capacity: int, dtype: mx.Dtype
) -> tuple[mx.array, mx.array]:
    """Buffers of `capacity` rows from the four arrays of `pack_8bit`."""
    _, heads, count, _ = packed[0].shape
    sizes = packed[0].shape[3], packed[2].shape[3]
    keys, values = library.kernel("restore_8bit", [*_QUANTIZED, "span"], ["keys", "values"])(
        inputs=[*packed, integers(count, capacity)],
        template=[("T", dtype), ("KEY_SIZE", sizes[0]), ("VALUE_SIZE", sizes[1])],
        grid=(capacity * max(sizes) // 4, heads, 1),
        threadgroup=_THREADGROUP,
        output_shapes=[(1, heads, capacity, size) for size in sizes],
        output_dtypes=[dtype, dtype],
    )
    return keys, values
