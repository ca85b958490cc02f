"""Drafts a whole block in one pass of a DFlash drafter."""

from collections.abc import Sequence

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from ds4.kernels.ops import Ops
from ds4.kernels.reference_sampling import Draw, gumbel
from ds4.model.architectures.heads.dflash import DFlashHead
from ds4.model.loading import weight_bytes
from ds4.speculate.draft import Draft
from ds4.speculate.drafter import Context, Propose
from ds4.speculate.tree import Candidates, best_prefixes

_SHORTLIST = 32
"""How many of a place's tokens may enter a tree."""

_Scores = NDArray[np.float32]


class DFlashDrafter:
    name = "draft-dflash"
    sequence_bytes = 0

    def __init__(self, head: DFlashHead, ops: Ops) -> None:
        self._head = head
        self._ops = ops
        self.depth = head.config.block_size - 1
        self.weight_bytes = weight_bytes(head)

    def passes(self, depth: int) -> int:
        return 1

    def begin(self) -> Propose:
        return self._propose

    def _propose(self, context: Context, depth: int) -> Draft:
        token, selector = context.tokens[-1], self._head.candidate_selector
        hidden, logits = self._head.denoise(context.cache.head_layers, token, depth)
        draws = [context.draw(len(context.tokens) + place) for place in range(depth)]
        if selector is None and not context.tree_budget:
            return Draft(np.asarray(self._ops.sample(logits, draws)).tolist())

        width = min(_SHORTLIST if selector is None else selector.width, logits.shape[-1])
        ids = mx.argpartition(-logits, width - 1)[:, :width]
        scores = mx.take_along_axis(logits, ids, axis=-1).astype(mx.float32)[:, None]
        if selector is not None:
            scores = scores + selector(hidden, token, ids)
        positions = _rank(ids, mx.broadcast_to(scores, (depth, width, width)), draws)
        if context.tree_budget:
            return best_prefixes(positions, context.tree_budget, independent=selector is None)
        return Draft([ranked[0][0] for ranked in positions])


def _rank(ids: mx.array, scores: mx.array, draws: Sequence[Draw]) -> Candidates:
    """Each place's shortlist, best first, given the best choice at the place before.

    `scores` is [place, choice at the place before, choice here].
    """
    noise = gumbel(draws, ids)
    mx.eval(ids, scores, noise)
    positions, best = [], 0
    places = zip(np.asarray(ids), np.asarray(scores), np.asarray(noise), draws, strict=True)
    for tokens, table, own_noise, draw in places:
        chances = _softmax(_perturb(table[best], own_noise, draw))
        order = np.argsort(-chances, kind="stable")[: np.count_nonzero(chances)]
        positions.append(list(zip(tokens[order].tolist(), chances[order].tolist(), strict=True)))
        best = order[0]
    return positions


def _perturb(logits: _Scores, noise: _Scores, draw: Draw) -> _Scores:
    """Ranks tokens as the draw does. A low temperature makes the drafter no surer of them."""
    if draw.temperature == 0:
        return logits
    ranked = -np.sort(-logits)[: draw.top_k or None]
    chances = _softmax(ranked / draw.temperature)
    kept = (np.cumsum(chances) - chances < draw.top_p) & (chances >= draw.min_p * chances[0])
    floor = ranked[kept].min(initial=ranked[0])
    return np.where(logits >= floor, logits + draw.temperature * noise, -np.inf)


def _softmax(scores: _Scores) -> _Scores:
    weights: _Scores = np.exp(scores - scores.max())
    return weights / np.float32(weights.sum())
