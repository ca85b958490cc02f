"""The checkpoints in memory: lookup by longest prefix, within a byte limit."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from ds4.cache.budget import StoreLimits
from ds4.cache.checkpoint import Checkpoint, Match
from ds4.model.state.cache import Mark
from ds4.tokens import Tokens


@dataclass
class _Entry:
    nbytes: int
    marks: tuple[Mark, ...]
    credit: int = 0


class CheckpointStore:
    """Owns the checkpoints that nothing is running on.

    Eviction is GreedyDual: using an entry credits it with the tokens it cost to build, on top
    of the credit of the last entry evicted. Cheap entries go first, and a costly one outlasts
    many of them, but not for ever. The latest entries are spared, because in a store full of
    long chats a new one would otherwise be evicted after every turn.
    """

    def __init__(self, limits: StoreLimits, on_change: Callable[[Checkpoint], None]) -> None:
        """`on_change` is called before an entry changes or leaves the store."""
        self._on_change = on_change
        self.limits = limits
        self.nbytes = 0
        self.prefetched_used = 0
        self.prefetched_wasted = 0
        self._entries: dict[Checkpoint, _Entry] = {}
        self._mark_users: Counter[Mark] = Counter()
        self._floor = 0

    def __len__(self) -> int:
        return len(self._entries)

    def __iter__(self) -> Iterator[Checkpoint]:
        return iter(self._entries)

    def match(self, keys: Tokens, limit: int) -> Match | None:
        """The entry that resumes furthest into the first `limit` keys."""
        return max(
            (checkpoint.match(keys, limit) for checkpoint in self._entries),
            key=lambda match: (match.position, match.supersedes, match.common),
            default=None,
        )

    def take(self, match: Match, keys: Tokens) -> Checkpoint:
        """Hand over the entry itself, rewound to the match. Nothing is copied."""
        checkpoint, cache = match.checkpoint, match.checkpoint.cache
        self._remove(checkpoint)
        if match.position < cache.length:
            self._waste(checkpoint, match.position)
            cache.rewind(cache.mark_at(match.position))
        checkpoint.keys, checkpoint.expected = keys, None
        checkpoint.borrowed = min(checkpoint.borrowed, match.position)
        return checkpoint

    def fork(self, match: Match, keys: Tokens) -> Checkpoint:
        """Hand over a copy. The entry stays, and is credited only for the tokens that were used."""
        self._credit(match.checkpoint, match.position)
        return match.fork(keys)

    def count_use(self, match: Match) -> bool:
        """Note that a request resumes from the match. True if it gains from a rebuild."""
        start = match.checkpoint.prefetched_from
        if start is None or match.position <= start:
            return False
        self.prefetched_used += match.position - start
        whole = match.position == len(match.checkpoint.keys)
        match.checkpoint.prefetched_from = None if whole else match.position
        return True

    def put(self, checkpoint: Checkpoint) -> None:
        """Takes ownership and waits for no copy. Entries that it makes redundant are dropped."""
        length = checkpoint.cache.length
        checkpoint.keys = checkpoint.keys[:length]
        matches = [entry.match(checkpoint.keys, length) for entry in self._entries]
        if length == 0 or any(m.position == length < m.checkpoint.useful for m in matches):
            self._waste(checkpoint, 0)
            return
        for match in matches:
            if match.supersedes and self._can_replace(checkpoint, match):
                self._absorb(checkpoint, match)
        checkpoint.cache.compact()
        marks = tuple(checkpoint.cache.marks.values())
        self._entries[checkpoint] = _Entry(checkpoint.cache.nbytes, marks)
        self.nbytes += checkpoint.cache.nbytes
        self.nbytes += sum(mark.nbytes for mark in marks if mark not in self._mark_users)
        self._mark_users.update(marks)
        self._credit(checkpoint, length)
        if self._entries[checkpoint].nbytes > self.limits.most:
            self._evict(checkpoint)
        self._shrink_to_share()
        self.shrink(self.limits.most)

    def owned_by(self, owner: int) -> Checkpoint | None:
        return next((each for each in self._entries if each.owner == owner), None)

    def bytes_of(self, checkpoint: Checkpoint) -> int:
        """With its marks, also those that other entries share."""
        entry = self._entries[checkpoint]
        return entry.nbytes + sum(mark.nbytes for mark in entry.marks)

    def expect(self, checkpoint: Checkpoint, tokens: int) -> None:
        """Note that no later prompt will share more than this many of the entry's tokens."""
        self._on_change(checkpoint)
        checkpoint.expected = min(tokens, len(checkpoint.keys))

    def hand_down(self, source: Checkpoint, fork: Checkpoint) -> None:
        """Credit the tokens that both hold to the fork, so that its source is evicted first."""
        fork.borrowed, source.borrowed = sorted((source.borrowed, fork.borrowed))
        self._entries[source].credit = 0
        self._credit(source, source.useful)

    def shrink(self, nbytes: int, pinned: Checkpoint | None = None) -> None:
        while self.nbytes > nbytes:
            others = (checkpoint for checkpoint in self._entries if checkpoint is not pinned)
            cheapest = min(others, key=self._credit_of, default=None)
            if cheapest is None:
                return
            self._evict(cheapest)

    def _shrink_to_share(self) -> None:
        older, spared = list(self._entries), 0
        while older:
            size = self.bytes_of(older[-1])
            if spared and spared + size > self.limits.share // 2:
                break
            spared += size
            older.pop()
        for checkpoint in sorted(older, key=self._credit_of)[:-1]:
            if self.nbytes - spared <= self.limits.share:
                return
            self._evict(checkpoint)

    def _can_replace(self, new: Checkpoint, old: Match) -> bool:
        useful = old.checkpoint.useful
        return new.cache.resumable(useful) >= old.checkpoint.cache.resumable(useful)

    def _absorb(self, new: Checkpoint, old: Match) -> None:
        own = set(new.cache.marks)
        for position, mark in old.checkpoint.cache.marks.items():
            if position <= old.common:
                new.cache.marks.setdefault(position, mark)
        new.thin(self.limits.marks, own)
        new.borrowed = min(new.borrowed, old.checkpoint.borrowed)
        self._waste(old.checkpoint, 0)
        self._remove(old.checkpoint)

    def _credit(self, checkpoint: Checkpoint, tokens_used: int) -> None:
        entry = self._entries[checkpoint]
        cost = max(1, min(tokens_used, checkpoint.useful - checkpoint.borrowed))
        entry.credit = max(entry.credit, self._floor + cost)

    def _credit_of(self, checkpoint: Checkpoint) -> int:
        return self._entries[checkpoint].credit

    def _evict(self, checkpoint: Checkpoint) -> None:
        least = min(entry.credit for entry in self._entries.values())
        self._floor = max(self._floor, least)
        self._waste(checkpoint, 0)
        self._remove(checkpoint)

    def _waste(self, checkpoint: Checkpoint, position: int) -> None:
        start = checkpoint.prefetched_from
        if start is not None:
            self.prefetched_wasted += checkpoint.cache.length - max(start, position)
            checkpoint.prefetched_from = start if start < position else None

    def _remove(self, checkpoint: Checkpoint) -> None:
        self._on_change(checkpoint)
        entry = self._entries.pop(checkpoint)
        self.nbytes -= entry.nbytes
        for mark in entry.marks:
            self._mark_users[mark] -= 1
            if not self._mark_users[mark]:
                del self._mark_users[mark]
                self.nbytes -= mark.nbytes
