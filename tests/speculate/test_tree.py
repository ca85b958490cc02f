import itertools
import math

import mlx.core as mx
import numpy as np
import pytest

from ds4.speculate.draft import Draft
from ds4.speculate.tree import best_prefixes, candidates

LOGITS = np.random.default_rng(0).normal(size=(4, 6)).astype(np.float32) * 2
CHANCES = np.exp(LOGITS) / np.exp(LOGITS).sum(-1, keepdims=True)


def paths(draft):
    found = [()]
    for token, parent in zip(draft.tokens, draft.parents, strict=True):
        found.append((*found[parent], token))
    return found[1:]


def chance(path):
    return math.prod(CHANCES[depth, token] for depth, token in enumerate(path))


@pytest.mark.parametrize("budget", [1, 5, 40])
def test_the_tree_is_the_most_probable_prefixes_in_order(budget):
    every = [p for depth in range(1, 5) for p in itertools.product(range(6), repeat=depth)]
    best = sorted(every, key=chance, reverse=True)[:budget]
    draft = best_prefixes(candidates(mx.array(LOGITS), budget), budget)
    assert paths(draft) == best
    assert draft.chances == pytest.approx([chance(path) for path in best], rel=1e-4)


def test_dependent_positions_branch_only_off_the_best_chain():
    draft = best_prefixes(candidates(mx.array(LOGITS), 12), 12, independent=False)
    chain = tuple(LOGITS.argmax(-1))
    assert len(draft) == 12
    assert all(path[:-1] == chain[: len(path) - 1] for path in paths(draft))


def test_the_start_of_a_tree_may_be_a_chain():
    tree = Draft([5, 6, 7], [0, 1, 0], [0.5, 0.4, 0.3])
    assert (tree.first(2).parents, tree.first(3).parents) == (None, [0, 1, 0])
    assert (tree.child(0, 7), tree.child(1, 7), [*map(len, tree.paths())]) == (
        3,
        None,
        [0, 1, 2, 1],
    )
