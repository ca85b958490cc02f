"""A token sequence and its computed state, as it passes between the store and its users."""

from collections.abc import Collection
from dataclasses import dataclass

from ds4.model.state.cache import SequenceCache
from ds4.tokens import Tokens, common_prefix


@dataclass(eq=False)
class Checkpoint:
    tokens: Tokens
    """In the store, exactly what the cache holds. In use, also what it is about to hold."""
    cache: SequenceCache
    owner: int | None = None
    """The request that last ran on it."""
    borrowed: int = 0
    """Leading tokens that were copied from another checkpoint, and so cost nothing to build."""
    expected: int | None = None
    """Leading tokens that the conversation will send again, if the rest is known to be dropped."""
    prefetched_from: int | None = None
    """From here on the tokens were rebuilt in the background, and no request has used them."""
    branches: frozenset[int] = frozenset()
    """Where later prompts are likely to leave these tokens."""

    @property
    def useful(self) -> int:
        return len(self.tokens) if self.expected is None else self.expected

    def match(self, tokens: Tokens, limit: int) -> "Match":
        common = common_prefix(self.tokens, tokens)
        return Match(self, common, self.cache.resumable(min(common, limit)))

    def thin(self, most: int, favoured: Collection[int] = ()) -> None:
        """Drop marks down to `most`, first those that save the least over the mark before."""
        marks = self.cache.marks
        while len(marks) > most:
            positions = sorted(marks)
            gaps = zip(positions, [0, *positions], strict=False)
            _, _, least = min((at in favoured, at - before, at) for at, before in gaps)
            del marks[least]


@dataclass(frozen=True)
class Match:
    checkpoint: Checkpoint
    common: int
    """How many leading tokens are the same."""
    position: int
    """How many of those can be resumed from."""

    @property
    def supersedes(self) -> bool:
        """Whether the matched tokens hold all that is useful in the checkpoint."""
        return self.common >= self.checkpoint.useful

    def fork(self, tokens: Tokens) -> Checkpoint:
        cache = self.checkpoint.cache
        copy = cache.fork(cache.mark_at(self.position))
        return Checkpoint(tokens, copy, borrowed=self.position, branches=self.checkpoint.branches)
