"""Sampling in stock ops.

The token is the argmax of the kept logits plus Gumbel noise. The noise is a hash of the draw's
key and the token id, so a draw depends on nothing else in the batch, and rounding in the logits
changes it only at a near tie.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import mlx.core as mx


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
    if all(draw.temperature == 0 for draw in draws):
        return mx.argmax(logits, axis=-1)
    return mx.stack([_sample_row(logits[row], draw) for row, draw in enumerate(draws)])


def _sample_row(logits: mx.array, draw: Draw) -> mx.array:
    if draw.temperature == 0:
        return mx.argmax(logits)
    scores = logits.astype(mx.float32)
    scores = (scores - scores.max()) / draw.temperature
    noisy = scores + gumbel([draw], mx.arange(scores.size, dtype=mx.uint32))[0]
    floor = _floor(scores, draw)
    return mx.argmax(noisy if floor is None else mx.where(scores >= floor, noisy, -mx.inf))


def _floor(scores: mx.array, draw: Draw) -> mx.array | None:
    floor = None
    kept = scores
    if 0 < draw.top_k < scores.size:
        kept = mx.topk(scores, draw.top_k)
        floor = kept.min()
    if draw.top_p < 1:
        weights = mx.exp(scores)
        total = (weights if floor is None else mx.where(scores >= floor, weights, 0)).sum()
        ranked = -mx.sort(-kept)
        mass_above = mx.cumsum(mx.exp(ranked), inclusive=False)
        # The best score is 0, and is kept even when top_p is.
        floor = mx.where(mass_above < draw.top_p * total, ranked, 0).min()
    if draw.min_p > 0:
        least = mx.log(mx.array(draw.min_p))
        floor = least if floor is None else mx.maximum(floor, least)
    return floor


def gumbel(draws: Sequence[Draw], ids: mx.array) -> mx.array:
    """Each draw's noise for its row of uint32 token ids."""
    low = mx.array([[draw.key & 0xFFFFFFFF] for draw in draws], mx.uint32)
    high = mx.array([[draw.key >> 32] for draw in draws], mx.uint32)
    bits = _scramble(_scramble(ids ^ low) + high)
    uniform = ((bits >> 9).astype(mx.float32) + 0.5) * 2.0**-23
    return -mx.log(-mx.log(uniform))


def _scramble(bits: mx.array) -> mx.array:
    """MurmurHash3's 32-bit finalizer."""
    bits = (bits ^ (bits >> 16)) * mx.array(0x85EBCA6B, mx.uint32)
    bits = (bits ^ (bits >> 13)) * mx.array(0xC2B2AE35, mx.uint32)
    return bits ^ (bits >> 16)
