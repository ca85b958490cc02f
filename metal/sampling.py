"""Sampling without a sort."""

import struct
from collections.abc import Sequence
from typing import TYPE_CHECKING

import mlx.core as mx

from ds4.metal.library import SIMD, Library, ceil_div

if TYPE_CHECKING:
    from ds4.kernels.reference_sampling import Draw

VOCABULARIES = range(8 * SIMD, 2**24)
"""Fewer would put the peaks in another address space. More could not be counted in floats."""

_THREADS = 512
_DIGITS = {mx.bfloat16: 16, mx.float16: 19, mx.float32: 32}
"""The leading bits that a value of each type can set in a float32."""
_SMALLEST, _LARGEST = 2.0**-126, 2.0**126


def sample(library: Library, logits: mx.array, draws: Sequence["Draw"]) -> mx.array:
    """A uint32 token for each row of [rows, vocabulary] logits, in two launches."""
    rows, vocabulary = logits.shape
    blocks = ceil_div(vocabulary, SIMD)
    shape = [("T", logits.dtype), ("VOCABULARY", vocabulary)]
    (peaks,) = library.kernel("sample_peaks", ["logits"], ["peaks"])(
        inputs=[logits],
        template=shape,
        grid=(blocks * SIMD, rows, 1),
        threadgroup=(256, 1, 1),
        output_shapes=[(rows, blocks)],
        output_dtypes=[mx.float32],
    )
    words = mx.array([_words(draw, vocabulary) for draw in draws], mx.uint32)
    return library.kernel("sample_pick", ["logits", "peaks", "draws"], ["tokens"])(
        inputs=[logits, peaks, words],
        template=[*shape, ("DIGITS", _DIGITS[logits.dtype]), ("THREADS", _THREADS)],
        grid=(_THREADS, rows, 1),
        threadgroup=(_THREADS, 1, 1),
        output_shapes=[(rows,)],
        output_dtypes=[mx.uint32],
    )[0]


def _words(draw: "Draw", vocabulary: int) -> tuple[int, ...]:
    top_k = draw.top_k if 0 < draw.top_k < vocabulary else 0
    temperature = draw.temperature and min(max(draw.temperature, _SMALLEST), _LARGEST)
    packed = struct.pack("<QIfff8x", draw.key, top_k, temperature, draw.top_p, draw.min_p)
    return struct.unpack("<8I", packed)
