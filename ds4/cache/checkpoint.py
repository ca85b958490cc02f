"""A sequence's keys and its computed state, as they pass between the store and its users."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass

from ds4.cache.marks import MarkPlan
from ds4.model.state.cache import Mark, SequenceCache
from ds4.tokens import Tokens, common_prefix


@dataclass(eq=False)
class Checkpoint:
    keys: Tokens
    """In the store, one for each computed token. In use, also those about to be computed."""
    cache: SequenceCache
    plan: MarkPlan | None = None
    """Set while a sequence or a rebuild runs on it."""
    owner: int | None = None
    """The number of the sequence that last ran on it."""
    borrowed: int = 0
    """Leading tokens that another checkpoint holds too, and that add nothing to its worth."""
    expected: int | None = None
    """Leading tokens that may be sent again, if the rest is known to be dropped."""
    prefetched_from: int | None = None
    """From here on the tokens were rebuilt in the background, and no request has used them."""
    branches: frozenset[int] = frozenset()
    """Where later prompts are likely to leave these tokens."""

    @property
    def useful(self) -> int:
        """How many leading tokens a later prompt may resume from."""
        return len(self.keys) if self.expected is None else self.expected

    def match(self, keys: Tokens, limit: int) -> "Match":
        """How far into the first `limit` of these keys a sequence could resume from here."""
        common = common_prefix(self.keys, keys)
        return Match(self, common, self.cache.resumable(min(common, limit)))

    def stops(self, count: int) -> list[int]:
        """After how many of the next `count` tokens the plan wants marks."""
        assert self.plan is not None
        start = self.cache.length
        return sorted(at - start for at in self.plan.wanted if start < at <= start + count)

    def keep(self, marks: Iterable[Mark] = ()) -> None:
        """Add these marks, and drop the least useful ones that the plan has no room for."""
        assert self.plan is not None
        for mark in marks:
            self.cache.keep(mark)
        self.thin(self.plan.most, self.plan.favoured)

    def thin(self, most: int, favoured: Collection[int]) -> None:
        """Drop marks down to `most`, first those that are closest to the mark before them."""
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
    """How many leading keys are the same."""
    position: int
    """How many of those can be resumed from."""

    @property
    def supersedes(self) -> bool:
        """Whether the matched keys cover all that is useful in the checkpoint."""
        return self.common >= self.checkpoint.useful

    def fork(self, keys: Tokens) -> Checkpoint:
        """A copy for `keys` that ends at `position`. The original is unchanged."""
        cache = self.checkpoint.cache
        copy = cache.fork(cache.mark_at(self.position))
        return Checkpoint(keys, copy, borrowed=self.position, branches=self.checkpoint.branches)
