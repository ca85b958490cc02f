"""Guessed tokens, as a chain or a tree."""

from collections.abc import Sequence
from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Draft:
    """Nodes count from 1. Node 0 is the sequence's last token, and so the row of each node in
    the verifying span is its number. Parents come first, so any leading part is a draft too.
    """

    tokens: Sequence[int]
    parents: Sequence[int] | None = None
    """Each token's parent node. None is a chain."""
    chances: Sequence[float] | None = None
    """For a tree: the drafter's probability of the path to each token, descending."""
    support: int | None = None
    """For a lookup: how many of the latest tokens the source matched, or evidence worth that."""
    pooled: bool = False
    """Whether it draws on other requests' text."""
    predicted: bool = False
    """Whether it comes from the client's prediction of the reply."""

    def __len__(self) -> int:
        return len(self.tokens)

    def first(self, count: int) -> "Draft":
        parents = self.parents and list(self.parents[:count])
        return replace(
            self,
            tokens=self.tokens[:count],
            parents=None if parents == list(range(len(parents or ()))) else parents,
            chances=self.chances and self.chances[:count],
        )

    def after(self, count: int) -> "Draft":
        """The rest of a chain, once its first `count` tokens are out of the way."""
        return replace(self, tokens=self.tokens[count:]) if count else self

    def paths(self) -> list[tuple[int, ...]]:
        """For every node, the root first: the draft's tokens that lead to it, its own included."""
        paths: list[tuple[int, ...]] = [()]
        for token, parent in zip(self.tokens, self.parents or range(len(self)), strict=True):
            paths.append((*paths[parent], token))
        return paths

    def child(self, node: int, token: int) -> int | None:
        return next(
            (child for child in self.children(node) if self.tokens[child - 1] == token), None
        )

    def children(self, node: int) -> list[int]:
        if self.parents is None:
            return [node + 1] if node < len(self) else []
        return [child for child, parent in enumerate(self.parents, 1) if parent == node]


NO_DRAFT = Draft(())
