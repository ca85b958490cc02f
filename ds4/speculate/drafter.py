"""What a drafter is. A draft only saves time: nothing it says can change a reply."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from ds4.kernels.reference_sampling import Draw
from ds4.model.state.cache import SequenceCache
from ds4.speculate.draft import Draft
from ds4.speculate.lookup.sources import Sources
from ds4.tokens import Tokens


@dataclass(frozen=True, slots=True)
class Context:
    tokens: Tokens
    """The prompt and the reply so far, negative at image rows. From call to call it only grows."""
    cache: SequenceCache
    """The target's, which must be left as it was. For a model it holds all but the last token."""
    draw: Callable[[int], Draw]
    """How the target will draw the token at a position. The same noise makes a better guess."""
    tree_budget: int
    """The most nodes in a tree. 0 asks for a chain."""
    shift: int = 0
    """What the prompt's images add to the target's rotary positions."""
    sources: Sources | None = None
    """What the reply may copy from. None is the prompt alone."""
    forced: Callable[[], list[int]] = list
    """Gives the tokens that a grammar forces after `tokens`."""


Propose = Callable[[Context, int], Draft | None]
"""Drafts for one sequence, at most that many tokens deep."""


class Drafter(Protocol):
    name: str
    depth: int
    """The deepest draft it can make."""
    weight_bytes: int
    sequence_bytes: int
    """The most that it holds for one sequence, outside that sequence's cache."""

    def passes(self, depth: int) -> int:
        """How many passes of a model a draft this deep takes. 0 for a lookup."""

    def begin(self) -> Propose:
        """A function that drafts for one new sequence, and may keep state between calls."""
