"""The queue of next prompts to prefill while no request needs the model.

A job holds only tokens. Its progress lives in the store, where any request finds it, so pausing
or dropping a job loses nothing.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from ds4.cache.checkpoint import Checkpoint, Match
from ds4.cache.store import CheckpointStore
from ds4.engine.budget import Budget
from ds4.engine.marks import plan_marks
from ds4.tokens import Tokens, common_prefix, starts_with

MOST_JOBS = 16


@dataclass(eq=False)
class Job:
    prompt: Tokens
    """Of the turn that has just ended."""
    prefix: Tokens
    """What the next turn's prompt is predicted to start with."""
    marks: Sequence[int]
    reached: int = 0


class RebuildQueue:
    def __init__(self, store: CheckpointStore, budget: Budget) -> None:
        self._store = store
        self._budget = budget
        self._jobs: list[Job] = []

    def __len__(self) -> int:
        return len(self._jobs)

    def add(self, job: Job) -> None:
        self._jobs = [
            older
            for older in self._jobs
            if not (starts_with(job.prompt, older.prefix) or starts_with(job.prompt, older.prompt))
        ]
        match = self._store.match(job.prefix, len(job.prefix))
        # With nothing left of the turn, a rebuild would only evict what the store chose to keep.
        if match is None or match.common == 0:
            return
        job.reached = match.position
        self._jobs.append(job)
        if len(self._jobs) > MOST_JOBS:
            self._jobs.remove(min(self._jobs, key=lambda job: len(job.prefix)))

    def branch_points(self, prompt: Tokens) -> list[int]:
        """A request that computes a job's tokens should leave a mark for the job's sake."""
        return [common_prefix(prompt, job.prefix) for job in self._jobs]

    def resume(self) -> tuple[Job, Checkpoint] | None:
        """The oldest job with work left, and the checkpoint to do it on. Put that back after."""
        while self._jobs:
            job = self._jobs[0]
            match = self._store.match(job.prefix, len(job.prefix))
            if match is not None and self._has_work(job, match):
                return job, self._claim(job, match)
            self.drop_oldest()
        return None

    def wanted_marks(self, job: Job) -> set[int]:
        return plan_marks(job.reached, len(job.prefix) - 1, job.marks, self._budget.marks)

    def drop_oldest(self) -> None:
        self._jobs.pop(0)

    def _has_work(self, job: Job, match: Match) -> bool:
        evicted = match.position < job.reached
        done = match.position == len(job.prefix)
        overtaken = match.common == len(job.prefix) < match.checkpoint.useful
        return not (evicted or done or overtaken)

    def _claim(self, job: Job, match: Match) -> Checkpoint:
        store, tokens = self._store, job.prefix[:]
        need = self._budget.sequence_bytes(len(tokens))
        free = self._budget.room - need
        # After long reasoning most of the buffer would stay empty, and a copy gives that back.
        in_place = match.supersedes and match.checkpoint.cache.nbytes <= 2 * need
        if not in_place:
            store.shrink(free, pinned=match.checkpoint)
        if in_place or store.nbytes > free:
            checkpoint = store.take(match, tokens)
            store.shrink(free)
        else:
            checkpoint = store.fork(match, tokens)
        checkpoint.owner = None
        checkpoint.branches = checkpoint.branches.union(job.marks)
        if checkpoint.prefetched_from is None:
            checkpoint.prefetched_from = match.position
        job.reached = match.position
        return checkpoint
