"""How often one drafter has been right about one sequence."""

from bisect import bisect_right
from collections.abc import Sequence

from ds4.speculate.draft import Draft

_BOUNDS = (1, 2, 3, 4, 6, 10, 16, 32)
"""Tokens fall into classes by how long a run of matching tokens precedes them."""
_LOOKUP_PRIOR = (0.1, 0.1, 0.2, 0.35, 0.5, 0.65, 0.8, 0.92, 0.96)
_MODEL_PRIOR = (0.7,) * len(_LOOKUP_PRIOR)
_PRIOR_WEIGHT = 4
_MEMORY = 0.97
_FADE = 0.99
_NEGLIGIBLE = 0.05


class Acceptance:
    def __init__(self, lookup: bool) -> None:
        self._prior = _LOOKUP_PRIOR if lookup else _MODEL_PRIOR
        self._hits = [0.0] * len(self._prior)
        self._tries = [0.0] * len(self._prior)
        self._tree_hits = self._tree_claims = 0.0

    def chain_gains(self, depth: int, support: int = 0) -> list[float]:
        """The chance that each token of a chain is accepted, until that becomes negligible."""
        gains, chance = [], 1.0
        for run in range(support, support + depth):
            kind = bisect_right(_BOUNDS, run)
            hits = self._hits[kind] + _PRIOR_WEIGHT * self._prior[kind]
            chance *= hits / (self._tries[kind] + _PRIOR_WEIGHT)
            if chance < _NEGLIGIBLE:
                break
            gains.append(chance)
        return gains

    def gains(self, draft: Draft) -> list[float]:
        if draft.chances is None:
            return self.chain_gains(len(draft), draft.support or 0)
        trust = (self._tree_hits + _PRIOR_WEIGHT) / (self._tree_claims + _PRIOR_WEIGHT)
        return [min(1.0, chance * trust) for chance in draft.chances]

    def score(self, draft: Draft, actual: Sequence[int]) -> None:
        """Learn from the tokens that came after a draft, whether or not it was verified."""
        node = 0
        for run, token in enumerate(actual, draft.support or 0):
            children = draft.children(node)
            if not children:
                return
            child = draft.child(node, token)
            kind = bisect_right(_BOUNDS, run)
            self._hits[kind] = self._hits[kind] * _MEMORY + (child is not None)
            self._tries[kind] = self._tries[kind] * _MEMORY + 1
            if draft.chances is not None:
                above = draft.chances[node - 1] if node else 1.0
                claim = sum(draft.chances[each - 1] for each in children) / max(above, 1e-9)
                self._tree_hits = self._tree_hits * _MEMORY + (child is not None)
                self._tree_claims = self._tree_claims * _MEMORY + claim
            if child is None:
                return
            node = child

    def fade(self) -> None:
        """Move the record towards the prior, so that a drafter that did badly is tried again."""
        self._hits = [hits * _FADE for hits in self._hits]
        self._tries = [tries * _FADE for tries in self._tries]
