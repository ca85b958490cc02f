"""What a DFlash drafter makes of its block's logits."""

import numpy as np
import pytest

from ds4.kernels.reference_sampling import Draw
from ds4.model.forward.span import Span
from ds4.speculate import dflash
from ds4.speculate.drafter import Context
from tests.support.driving import text
from tests.support.heads import DFLASH_2, build_dflash, load_head

PROMPT = text(12)


@pytest.fixture
def propose(tiny_model, tmp_path):
    def load(**own):
        target = tiny_model(script=None)
        # Peaked, like a trained drafter, so that trees grow deep.
        own = {"output_multiplier": 4.0, **own}
        runner, drafter = load_head(target.path, build_dflash(tmp_path, target, False, own=own))
        cache = runner.new_cache()
        runner.forward([Span(cache, PROMPT[:-1])])

        def run(tree_budget, depth=5, seed=1, temperature=0.0, **filters):
            def draw(position):
                return Draw(
                    0x9E3779B97F4A7C15 * (100 * seed + position) % 2**64, temperature, **filters
                )

            return drafter.begin()(Context(PROMPT, cache, draw, tree_budget), depth)

        return run

    return load


def best_path(draft):
    node, path = 0, []
    while children := draft.children(node):
        node = children[0]
        path.append(draft.tokens[node - 1])
    return path


@pytest.mark.parametrize(
    ("sampling", "varies"),
    [
        ({}, False),
        ({"temperature": 1.0}, True),
        ({"temperature": 5.0, "top_k": 3}, True),
        ({"temperature": 1.5, "top_p": 0.8}, True),
        ({"temperature": 1.5, "top_p": 0.0}, False),
        ({"temperature": 2.0, "min_p": 0.2}, True),
    ],
    ids=str,
)
def test_a_trees_best_path_is_what_the_sampler_draws(propose, sampling, varies, monkeypatch):
    # A shortlist knows nothing of the probability beyond it, which would move the top-p floor.
    monkeypatch.setattr(dflash, "_SHORTLIST", 1000)
    run = propose()
    chains = [run(0, 3, seed, **sampling).tokens for seed in range(8)]
    assert [best_path(run(500, 3, seed, **sampling)) for seed in range(8)] == chains
    assert (len(set(map(tuple, chains))) > 1) == varies


def test_a_tree_fills_its_budget_within_the_depth(propose):
    tree = propose()(24, depth=2)
    assert (len(tree), max(map(len, tree.paths()))) == (24, 2)
    assert np.all(np.diff(tree.chances) <= 0)


def test_a_short_draft_is_the_start_of_a_long_one(propose):
    run = propose()
    assert run(0, depth=2).tokens == run(0).tokens[:2]


def test_version_2_branches_only_off_the_path_that_its_scores_assume(propose):
    run = propose(**DFLASH_2)
    tree = run(40)
    assert best_path(tree) == run(0).tokens
    assert len(set(tree.parents)) == 5
