"""The one owner of computed state. Only it takes, forks, evicts or saves a checkpoint."""

import logging
from collections.abc import Callable, Collection
from dataclasses import dataclass

from ds4.cache.budget import Budget, StoreLimits
from ds4.cache.checkpoint import Checkpoint, Match
from ds4.cache.checkpoint_store import CheckpointStore
from ds4.cache.disk.opening import open_tier
from ds4.cache.marks import MarkPlan, mark_positions
from ds4.cache.messages import CacheStatus, Rebuild, Resume, Source
from ds4.cache.rebuild_queue import RebuildQueue
from ds4.model.forward.images import PromptImages
from ds4.model.forward.runner import Runner
from ds4.settings import Settings
from ds4.tokens import ModelInput, Tokens, common_prefix

log = logging.getLogger(__name__)

_WORTHWHILE_TOKENS = 32
"""To save fewer, it does not pay to wait for another sequence, or to keep a mark or a copy."""

_SPARE_MARKS = 2
"""One for the point of resuming, and one for a later arrival that shares the prompt."""

Prefill = Callable[[Checkpoint, Tokens, PromptImages | None], None]
"""Computes one short chunk of these tokens on the checkpoint, from where its cache ends."""

Encode = Callable[[ModelInput, int], PromptImages]
"""Gives a prefix's images, after one short piece of work if that position lacks its features."""


@dataclass(frozen=True)
class Lookup:
    """The best state in memory for some keys. Any other call on the cache outdates it."""

    keys: Tokens
    limit: int
    match: Match | None
    source: Source
    plan: MarkPlan
    branches: frozenset[int]


class PrefixCache:
    """Used on the MLX thread only. A `free_bytes` is what the running sequences leave to it."""

    def __init__(
        self,
        runner: Runner,
        budget: Budget,
        limits: StoreLimits,
        settings: Settings,
        model: str,
        weights: str | None,
    ) -> None:
        """`weights` identifies the model's files, and None turns the disk tier off."""
        self._new_cache = runner.new_cache
        self._budget = budget
        self._rebuilds_in_background = settings.rebuild == "background"
        self._disk = open_tier(runner, model, weights, settings) if weights else None
        self._store = CheckpointStore(limits, self._disk.forget if self._disk else lambda _: None)
        self._rebuilds = RebuildQueue()
        self._live: list[Checkpoint] = []
        self._rebuilt_tokens = 0

    def lookup(self, keys: Tokens, limit: int, marks: Collection[int]) -> Lookup:
        """Find what resumes furthest into the first `limit` keys, stored or running.

        `marks` are the positions that later prompts are likely to branch from. Nothing changes.
        """
        match = self._store.match(keys, limit)
        source: Source = "memory" if match and match.position else "none"
        for checkpoint in self._live:
            live = checkpoint.match(keys, limit)
            if live.position - (match.position if match else 0) >= _WORTHWHILE_TOKENS:
                match, source = live, "running"
        start = match.position if match else 0
        # Where prompts have parted once, or a queued rebuild will part, they may part again.
        partings = [*self._rebuilds.branch_points(keys), match.common if match else 0]
        branches = frozenset([*marks, *(at for at in partings if at - start >= _WORTHWHILE_TOKENS)])
        wanted = mark_positions(start, len(keys) - 1, branches, self._budget.marks)
        inherited = sum(at <= start for at in match.checkpoint.cache.marks) if match else 0
        most = min(inherited + len(wanted) + _SPARE_MARKS, self._budget.marks)
        return Lookup(keys, limit, match, source, MarkPlan(wanted, set(marks), most), branches)

    def share_prefill(self, keys: Tokens, limit: int) -> Callable[[], bool] | None:
        """If a running sequence is about to compute much of these keys, have it leave a mark.

        Returns a function that is true for as long as that is worth waiting for, or else None.
        """
        for leader in self._live:
            shared = min(common_prefix(leader.keys, keys), limit)
            if shared - leader.cache.length < _WORTHWHILE_TOKENS:
                continue
            stored = self._store.match(keys, limit)
            if stored is None or shared - stored.position >= _WORTHWHILE_TOKENS:
                break
        else:
            return None
        plan = leader.plan
        assert plan is not None
        plan.wanted.add(shared)
        plan.favoured.add(shared)
        return lambda: leader.plan is plan and leader.cache.length < shared

    def acquire(
        self, found: Lookup, owner: int, free_bytes: int
    ) -> tuple[Checkpoint, Resume] | None:
        """Hand out a checkpoint for the keys, which the caller has to itself until `release`.

        It comes from disk if that beats the lookup. None means that the disk is still being read:
        call again in the next step, or the read is abandoned.
        """
        keys, match, source = found.keys, found.match, found.source
        diverged = None if match is None or match.supersedes else match.common
        if self._disk and (stored := self._disk.match(keys, found.limit, match)):
            self.shrink(free_bytes)
            if (cache := self._disk.load(stored, alone=not self._live)) is None:
                return None
            checkpoint, source, diverged = Checkpoint(keys, cache), "disk", stored.diverged
        elif match is None or source == "none":
            self.shrink(free_bytes)
            checkpoint = Checkpoint(keys, self._new_cache())
        elif source == "running":
            self.shrink(free_bytes)
            checkpoint = match.fork(keys)
        else:
            source = "rebuild" if self._store.count_use(match) else source
            checkpoint = self._take_or_fork(match, keys, free_bytes, fork=not match.supersedes)
            if checkpoint is match.checkpoint:
                # Its conversation has gone on, so from now it is worth its whole length.
                checkpoint.borrowed = 0
                # An edit of the new message will branch where the turn before it ended.
                checkpoint.cache.keep(checkpoint.cache.mark_at(match.position))
        checkpoint.owner, checkpoint.branches, checkpoint.plan = owner, found.branches, found.plan
        checkpoint.keep()
        self._live.append(checkpoint)
        return checkpoint, Resume(cached=checkpoint.cache.length, source=source, diverged=diverged)

    def release(
        self, checkpoint: Checkpoint, keep: bool = True, expected: int | None = None
    ) -> None:
        """Take a checkpoint back into the store without a copy, or drop it.

        With `expected`, a prompt that shares that many keys may take it over, and not fork it.
        """
        self._live.remove(checkpoint)
        checkpoint.plan = None
        if expected is not None:
            checkpoint.expected = min(expected, checkpoint.cache.length)
        if keep:
            self._store.put(checkpoint)

    def shrink(self, free_bytes: int) -> None:
        """Evict stored checkpoints, the least valuable first, until the rest fit."""
        self._store.shrink(free_bytes)

    def halve(self, spare_latest: bool) -> int:
        """Evict half of the store, if need be sparing its latest entry. Returns the bytes freed."""
        before, stored = self._store.nbytes, list(self._store)
        self._store.shrink(before // 2, pinned=stored[-1] if stored and spare_latest else None)
        return before - self._store.nbytes

    def prefetch(self, job: Rebuild) -> None:
        """Note what will follow a turn that has ended, and queue the work of computing it."""
        if self._disk:
            self._disk.note_activity()
        if turn := self._store.owned_by(job.owner):
            if job.keeps_reply:
                job.marks.add(len(turn.keys))
            else:
                # After a tool loop the next prompt drops the reasoning of every step, and so
                # leaves this one early. A regenerate would still send all of this prompt again.
                common = common_prefix(turn.keys, job.prefix.keys)
                is_costly = len(job.prompt) - common >= _WORTHWHILE_TOKENS
                self._store.expect(turn, len(job.prompt) if is_costly else common)
        match = self._store.match(job.prefix.keys, len(job.prefix))
        # With nothing left of the turn, a rebuild would only evict what the store chose to keep.
        if self._rebuilds_in_background and match is not None and match.common:
            job.reached = match.position
            self._rebuilds.add(job)

    def work(self, prefill: Prefill, encode: Encode) -> float | None:
        """Do one short piece of rebuilding or saving. Call it only while no sequence runs.

        Returns the seconds until the next piece is due, or None if nothing is left.
        """
        if self._disk and self._disk.is_overdue:
            return self._disk.save(self._store) or 0
        while self._rebuilds:
            try:
                if self._rebuild(self._rebuilds.oldest, prefill, encode):
                    return 0
            except Exception:
                log.exception("A rebuild failed; the next turn will prefill for itself")
            self._rebuilds.drop_oldest()
        return self._disk.save(self._store) if self._disk else None

    @property
    def is_save_due(self) -> bool:
        """Whether finished chats have waited long enough for the running sequences to end."""
        return self._disk is not None and self._disk.is_due_while_busy

    def save_between_steps(self) -> None:
        """Do one short piece of saving, beside running sequences. Call it when `is_save_due`."""
        assert self._disk is not None
        self._disk.save_while_busy(self._store)

    def end_step(self) -> None:
        """Call after each step of the running sequences."""
        if self._disk:
            self._disk.note_activity()
            self._disk.drop_unwanted_load()

    def status(self) -> CacheStatus:
        return CacheStatus(
            checkpoints=len(self._store),
            checkpoint_bytes=self._store.nbytes,
            disk_bytes=self._disk.store.nbytes if self._disk else 0,
            rebuilds_queued=len(self._rebuilds),
            rebuilt_tokens=self._rebuilt_tokens,
            rebuilt_tokens_used=self._store.prefetched_used,
            rebuilt_tokens_wasted=self._store.prefetched_wasted,
        )

    def trim_disk(self) -> None:
        """Get back within the disk's limit, which the process's loaded models share."""
        if self._disk:
            self._disk.trim()

    def suspend(self) -> None:
        """The model will be loaded again, so have `close` write the short chats too."""
        if self._disk:
            self._disk.save_short_prefixes()

    def resume(self) -> None:
        """The model was suspended before, so look on disk for short chats too."""
        if self._disk:
            self._disk.read_short_prefixes()

    def close(self) -> None:
        """Write to disk whatever is not there yet."""
        if self._disk:
            self._disk.close(self._store)

    def _rebuild(self, job: Rebuild, prefill: Prefill, encode: Encode) -> bool:
        """Compute the job's next chunk. False if it is done, or no longer worth doing."""
        end = len(job.prefix)
        match = self._store.match(job.prefix.keys, end)
        if match is None or match.position < job.reached:
            return False  # Its progress was evicted.
        if match.position == end or match.common == end < match.checkpoint.useful:
            return False
        images = encode(job.prefix, match.position) if job.prefix.images else None
        if images and images.span_end(match.position, end) == match.position:
            return True
        checkpoint = self._claim_for_rebuild(job, match)
        wanted = mark_positions(match.position, end - 1, job.marks, self._budget.marks)
        checkpoint.plan = MarkPlan(wanted, job.marks, self._budget.marks)
        if match.position in job.marks:
            checkpoint.keep([checkpoint.cache.mark_at(match.position)])
        checkpoint.owner, checkpoint.branches = None, checkpoint.branches.union(job.marks)
        if checkpoint.prefetched_from is None:
            checkpoint.prefetched_from = match.position
        prefill(checkpoint, job.prefix.tokens, images)
        job.reached, checkpoint.plan = checkpoint.cache.length, None
        self._rebuilt_tokens += job.reached - match.position
        self._store.put(checkpoint)
        return True

    def _claim_for_rebuild(self, job: Rebuild, match: Match) -> Checkpoint:
        """State that a request may still want is forked, for as long as there is room for both."""
        source, need = match.checkpoint, self._budget.sequence_bytes(len(job.prefix))
        is_own = source.owner == job.owner
        if match.supersedes:
            # After long reasoning most of the buffer would stay empty, and a copy gives that back.
            fork = source.cache.nbytes > 2 * need
        else:
            fork = not is_own or self._store.bytes_of(source) + need <= self._store.limits.most
        checkpoint = self._take_or_fork(
            match, job.prefix.keys, self._budget.cache_bytes - need, fork
        )
        if is_own and checkpoint is not source:
            self._store.hand_down(source, checkpoint)
        return checkpoint

    def _take_or_fork(self, match: Match, keys: Tokens, free_bytes: int, fork: bool) -> Checkpoint:
        """A fork leaves the entry in the store. Without room for that, the entry itself is used."""
        if fork:
            self._store.shrink(free_bytes, pinned=match.checkpoint)
            if self._store.nbytes <= free_bytes:
                return self._store.fork(match, keys)
        checkpoint = self._store.take(match, keys)
        self._store.shrink(free_bytes)
        return checkpoint
