"""Sampling in stock ops.

The token is the argmax of the kept logits plus Gumbel noise. The noise is a hash of the draw's
key and the token id, so a draw depends on nothing else in the batch, and rounding in the logits
changes it only at a near tie.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache, partial

import mlx.core as mx
import numpy as np

_HOTTEST = 2.0**126
"""A higher temperature would be infinite in float32."""


@dataclass(frozen=True, slots=True)
class Draw:
    """The filters see the tempered distribution, in the order top-k, top-p, min-p.

    Each is a floor under the logits, so tokens that tie with the last one kept are kept too.
    """

    key: int
    """64 random bits."""
    temperature: float
    """0 is greedy, with ties going to the lowest id."""
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0


def sample(logits: mx.array, draws: Sequence[Draw]) -> mx.array:
    """One uint32 token for each row, in a number of launches that does not grow with the rows."""
    random = [draw for draw in draws if draw.temperature]
    if not random:
        return mx.argmax(logits, axis=-1)
    vocabulary = logits.shape[1]
    temperature, noise, top_p, least = _columns(map(_settings, draws), mx.float32)
    if any(draw.top_p < 1 or _kept(draw, vocabulary) < vocabulary for draw in random):
        ranked = mx.sort(logits, axis=-1)
        peak = ranked[:, -1:]
        cuts = mx.array([[vocabulary - _kept(draw, vocabulary)] for draw in draws])
        kth = mx.take_along_axis(ranked, cuts, axis=-1)
        weights = _weights(ranked, peak, temperature, kth)
        best = slice(-max(_kept(draw, vocabulary) for draw in random), None)
        above = mx.cumsum(weights[:, best], axis=-1, reverse=True, inclusive=False)
        total = weights.sum(axis=-1, keepdims=True)
        nucleus = _nucleus(ranked[:, best], peak, temperature, kth, above, total, top_p)
        floor = nucleus.min(axis=-1, keepdims=True)
    else:
        peak, floor = logits.max(axis=-1, keepdims=True), least
    keys = _key_halves(draws)
    merits = _merits(logits, peak, temperature, floor, least, noise, _ids(vocabulary), *keys)
    return mx.argmax(merits, axis=-1)


def gumbel(draws: Sequence[Draw], ids: mx.array) -> mx.array:
    """Each draw's noise for its row of uint32 token ids."""
    return _gumbel(ids, *_key_halves(draws))


def _settings(draw: Draw) -> tuple[float, float, float, float]:
    """The temperature, the weight of the noise, top-p, and min-p as a floor under the scores."""
    return (
        min(draw.temperature or 1.0, _HOTTEST),
        float(draw.temperature > 0),
        draw.top_p if draw.top_p < 1 else math.inf,
        math.log(draw.min_p) if draw.min_p > 0 else -math.inf,
    )


def _kept(draw: Draw, vocabulary: int) -> int:
    return draw.top_k if 0 < draw.top_k < vocabulary else vocabulary


def _key_halves(draws: Sequence[Draw]) -> list[mx.array]:
    return _columns(((draw.key & 0xFFFFFFFF, draw.key >> 32) for draw in draws), mx.uint32)


def _columns(rows: Iterable[tuple[float, ...]], dtype: mx.Dtype) -> list[mx.array]:
    return [mx.array(column, dtype)[:, None] for column in zip(*rows, strict=True)]


@cache
def _ids(vocabulary: int) -> mx.array:
    # An array from NumPy needs no launch, and any thread may use it.
    return mx.array(np.arange(vocabulary, dtype=np.uint32))


def _scores(logits: mx.array, peak: mx.array, temperature: mx.array) -> mx.array:
    return (logits.astype(mx.float32) - peak.astype(mx.float32)) / temperature


@partial(mx.compile, shapeless=True)
def _weights(ranked: mx.array, peak: mx.array, temperature: mx.array, kth: mx.array) -> mx.array:
    return mx.where(ranked >= kth, mx.exp(_scores(ranked, peak, temperature)), 0)


@partial(mx.compile, shapeless=True)
def _nucleus(
    ranked: mx.array,
    peak: mx.array,
    temperature: mx.array,
    kth: mx.array,
    mass_above: mx.array,
    total: mx.array,
    top_p: mx.array,
) -> mx.array:
    """The scores that top-k and top-p keep. The rest become 0, the score of the best token."""
    kept = (ranked >= kth) & (mass_above < top_p * total)
    return mx.where(kept, _scores(ranked, peak, temperature), 0)


@partial(mx.compile, shapeless=True)
def _merits(
    logits: mx.array,
    peak: mx.array,
    temperature: mx.array,
    floor: mx.array,
    least: mx.array,
    noise: mx.array,
    ids: mx.array,
    low: mx.array,
    high: mx.array,
) -> mx.array:
    scores = _scores(logits, peak, temperature)
    kept = (scores >= floor) & (scores >= least)
    return mx.where(kept, scores + noise * _gumbel(ids, low, high), -mx.inf)


def _gumbel(ids: mx.array, low: mx.array, high: mx.array) -> mx.array:
    bits = _scramble(_scramble(ids ^ low) + high)
    # `mx.compile` writes constants with seven digits. 2**23 has no more, but its inverse does.
    uniform = ((bits >> 9).astype(mx.float32) + 0.5) / 2.0**23
    return -mx.log(-mx.log(uniform))


def _scramble(bits: mx.array) -> mx.array:
    """MurmurHash3's 32-bit finalizer."""
    bits = (bits ^ (bits >> 16)) * mx.array(0x85EBCA6B, mx.uint32)
    bits = (bits ^ (bits >> 13)) * mx.array(0xC2B2AE35, mx.uint32)
    return bits ^ (bits >> 16)
