"""Draft trees: the most probable prefixes under per-position distributions (DDTree)."""

import heapq
from collections.abc import Sequence

import mlx.core as mx
import numpy as np

from ds4.speculate.draft import Draft

Candidates = Sequence[Sequence[tuple[int, float]]]
"""For each position: tokens and their probabilities, best first."""


def candidates(logits: mx.array, width: int) -> Candidates:
    """The `width` best of each row of [positions, vocabulary] logits."""
    width = min(width, logits.shape[-1])
    ids = mx.argpartition(-logits, width - 1)[:, :width]
    chances = mx.take_along_axis(mx.softmax(logits.astype(mx.float32), axis=-1), ids, axis=-1)
    mx.eval(ids, chances)
    return [
        sorted(zip(*pair, strict=True), key=lambda candidate: -candidate[1])
        for pair in zip(np.asarray(ids).tolist(), np.asarray(chances).tolist(), strict=True)
    ]


def best_prefixes(positions: Candidates, budget: int, independent: bool = True) -> Draft:
    """Best first, so the nodes descend in probability and each comes after its parent.

    An autoregressive drafter's positions are not `independent`: each assumes the best token at
    the one before, so only those tokens get children.
    """
    tokens: list[int] = []
    parents: list[int] = []
    chances: list[float] = []
    # A node's next sibling and first child are the only prefixes that can follow it in rank.
    frontier = [(-positions[0][0][1], 0, 0, 0)] if positions else []
    while frontier and len(tokens) < budget:
        negated, depth, rank, parent = heapq.heappop(frontier)
        tokens.append(positions[depth][rank][0])
        parents.append(parent)
        chances.append(-negated)
        if rank + 1 < len(positions[depth]):
            above = chances[parent - 1] if parent else 1.0
            sibling = above * positions[depth][rank + 1][1]
            heapq.heappush(frontier, (-sibling, depth, rank + 1, parent))
        if depth + 1 < len(positions) and (independent or rank == 0):
            child = chances[-1] * positions[depth + 1][0][1]
            heapq.heappush(frontier, (-child, depth + 1, 0, len(tokens)))
    return Draft(tokens, parents, chances)
