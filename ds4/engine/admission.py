"""Gives a waiting sequence its memory and the best state to start from."""

from collections.abc import Callable

from ds4.cache.checkpoint import Checkpoint, Match
from ds4.cache.disk.tier import DiskTier
from ds4.cache.store import CheckpointStore
from ds4.engine.budget import Budget
from ds4.engine.marks import plan_marks
from ds4.engine.rebuild import RebuildQueue
from ds4.engine.request import Resume, Source
from ds4.engine.sequence import Sequence
from ds4.model.state.cache import SequenceCache

_REPLY_ALLOWANCE = 512
"""Reply tokens reserved at a time. Reserving a whole max_tokens would keep most batches at one."""

_WORTH_SHARING = 32
"""Tokens. For fewer, waiting for another sequence or keeping a mark costs more than it saves."""

_SPARE_MARKS = 2
"""For the point of resuming, and for a later arrival that shares the prompt."""


class Admission:
    def __init__(
        self,
        budget: Budget,
        store: CheckpointStore,
        disk: DiskTier | None,
        rebuilds: RebuildQueue,
        new_cache: Callable[[], SequenceCache],
    ) -> None:
        self._budget = budget
        self._store = store
        self._disk = disk
        self._rebuilds = rebuilds
        self._new_cache = new_cache

    def follows(self, sequence: Sequence, running: list[Sequence]) -> bool:
        """Whether it had better wait for a running sequence to compute their common prefix."""
        if sequence.leader is not None:
            leader, shared = sequence.leader
            if leader.checkpoint is not None and leader.computed < shared:
                return True
            sequence.leader = None
        tokens, limit = sequence.tokens, len(sequence.tokens) - 1
        for other in running:
            assert other.checkpoint is not None
            shared = min(other.checkpoint.match(tokens, limit).common, limit)
            if shared - other.computed < _WORTH_SHARING:
                continue
            stored = self._store.match(tokens, limit)
            if stored is None or shared - stored.position >= _WORTH_SHARING:
                other.wanted_marks.add(shared)
                other.favoured_marks.add(shared)
                sequence.leader = other, shared
                return True
        return False

    def admit(self, sequence: Sequence, running: list[Sequence]) -> Resume | None:
        """None if it does not fit beside the running sequences, or is still loading from disk."""
        tokens = sequence.tokens
        match, source = self._best_match(sequence, running)
        branches = self._plan_marks(sequence, match)
        left = self._reserve(sequence, running)
        if left < 0 and running:
            return None
        diverged = None if match is None or match.supersedes else match.common
        if self._disk and (stored := self._disk.match(tokens, len(tokens) - 1, match)):
            self._store.shrink(left)
            if (cache := self._disk.load(stored, alone=not running)) is None:
                return None
            checkpoint, source, diverged = Checkpoint(tokens, cache), "disk", stored.diverged
        elif match is None or source == "none":
            self._store.shrink(left)
            checkpoint = Checkpoint(tokens, self._new_cache())
        elif source == "running":
            self._store.shrink(left)
            checkpoint = match.fork(tokens)
        else:
            source = "rebuild" if self._store.count_use(match) else source
            checkpoint = self._claim(match, sequence, left)
        checkpoint.owner, checkpoint.branches = sequence.number, branches
        checkpoint.thin(sequence.most_marks, sequence.favoured_marks)
        sequence.checkpoint = checkpoint
        # A checkpoint that was taken over may hold longer buffers than this sequence needs.
        self._store.shrink(self._reserve(sequence, running))
        return Resume(cached=checkpoint.cache.length, source=source, diverged=diverged)

    def extend(self, sequence: Sequence, running: list[Sequence]) -> bool:
        """Reserve a running sequence's next stretch. False if the others leave no room for it."""
        held = sequence.reserved_tokens, sequence.reserved_bytes
        left = self._reserve(sequence, running)
        if left < 0 and len(running) > 1:
            sequence.reserved_tokens, sequence.reserved_bytes = held
            return False
        self._store.shrink(left)
        return True

    def _best_match(
        self, sequence: Sequence, running: list[Sequence]
    ) -> tuple[Match | None, Source]:
        tokens, limit = sequence.tokens, len(sequence.tokens) - 1
        best = self._store.match(tokens, limit)
        source: Source = "memory" if best and best.position else "none"
        for other in running:
            assert other.checkpoint is not None
            live = other.checkpoint.match(tokens, limit)
            if live.position - (best.position if best else 0) >= _WORTH_SHARING:
                best, source = live, "running"
        return best, source

    def _plan_marks(self, sequence: Sequence, match: Match | None) -> frozenset[int]:
        """Returns the positions that later prompts are likely to branch from."""
        start, end = match.position if match else 0, len(sequence.tokens) - 1
        # Where prompts have parted once, they are likely to part again.
        branches = [*self._rebuilds.branch_points(sequence.tokens), match.common if match else 0]
        chosen = [*sequence.favoured_marks, *(b for b in branches if b - start >= _WORTH_SHARING)]
        sequence.wanted_marks = plan_marks(start, end, chosen, self._budget.marks)
        inherited = sum(at <= start for at in match.checkpoint.cache.marks) if match else 0
        marks = inherited + len(sequence.wanted_marks) + _SPARE_MARKS
        sequence.most_marks = min(marks, self._budget.marks)
        return frozenset(chosen)

    def _claim(self, match: Match, sequence: Sequence, left: int) -> Checkpoint:
        store = self._store
        if not match.supersedes:
            store.shrink(left, pinned=match.checkpoint)
            if store.nbytes <= left:
                return store.fork(match, sequence.tokens)
        checkpoint = store.take(match, sequence.tokens)
        # Its conversation has gone on, so from now it is worth its whole length.
        checkpoint.borrowed = 0
        # The end of the turn before is where an edit of the new message will branch.
        checkpoint.cache.keep(checkpoint.cache.mark_at(match.position))
        return checkpoint

    def _reserve(self, sequence: Sequence, running: list[Sequence]) -> int:
        """Returns the bytes that this leaves for the store."""
        tokens = len(sequence.tokens) + sequence.in_flight + min(sequence.room, _REPLY_ALLOWANCE)
        footprint = self._budget.footprint
        held = sequence.checkpoint.cache.nbytes if sequence.checkpoint else 0
        marks = sequence.most_marks * footprint.mark_bytes(tokens)
        sequence.reserved_tokens = tokens
        sequence.reserved_bytes = max(footprint.cache_bytes(tokens), held) + marks
        sequence.reserved_bytes += self._budget.drafting_bytes
        others = sum(other.reserved_bytes for other in running if other is not sequence)
        return self._budget.room - others - sequence.reserved_bytes
