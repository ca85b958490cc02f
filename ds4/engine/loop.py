"""The step loop: admit, plan, run, finish. Everything here happens on the MLX thread."""

import logging
from collections.abc import Callable
from functools import partial

from ds4.cache.disk.tier import DiskTier
from ds4.cache.store import CheckpointStore, StoreLimits
from ds4.engine.admission import Admission
from ds4.engine.budget import Budget
from ds4.engine.chunk_sizer import BACKGROUND_SECONDS, ChunkSizer
from ds4.engine.drafting import Drafting
from ds4.engine.executor import Executor
from ds4.engine.rebuild import Job, RebuildQueue
from ds4.engine.scheduler import Scheduler, Work
from ds4.engine.sequence import Sequence
from ds4.engine.status import Status
from ds4.errors import Ds4Error, EngineError
from ds4.model import device
from ds4.model.forward.runner import Runner
from ds4.settings import Settings
from ds4.tokens import Tokens

log = logging.getLogger(__name__)


class StepLoop:
    def __init__(
        self,
        runner: Runner,
        budget: Budget,
        limits: StoreLimits,
        disk: DiskTier | None,
        pace: ChunkSizer,
        drafting: Drafting | None,
        settings: Settings,
    ) -> None:
        self._drafting = drafting
        self._budget = budget
        self._pace = pace
        self._rebuilds_in_background = settings.rebuild == "background"
        self._rebuilt = 0
        self.store = CheckpointStore(limits)
        self.disk = disk
        self._rebuilds = RebuildQueue(self.store, budget)
        admission = Admission(budget, self.store, disk, self._rebuilds, runner.new_cache)
        self._scheduler = Scheduler(admission, self.store, pace, settings.max_batch)
        # On a CPU, Python and the model compete for the same cores, so there is nothing to hide.
        self._stepper = Executor(runner, pace, self._guard, overlap=device.overlaps_steps())

    @property
    def has_requests(self) -> bool:
        return bool(self._scheduler.running or self._scheduler.waiting)

    def add(self, sequence: Sequence) -> None:
        self._scheduler.waiting.append(sequence)

    def warm(self, turn: Sequence, prefix: Tokens, marks: tuple[int, ...]) -> None:
        if self.disk:
            self.disk.pause()
        self.store.expect(turn.number, prefix)
        if self._rebuilds_in_background:
            self._rebuilds.add(Job(turn.tokens[: turn.prompt_length], prefix, marks))

    def step(self) -> None:
        for sequence in (*self._scheduler.running, *self._scheduler.waiting):
            if sequence.cancelled:
                self._finish(sequence)
        self._admit()
        if self.disk:
            self.disk.pause()
            self.disk.end_admissions()
        works: list[Work] = []
        try:
            if self._should_catch_up():
                self._stepper.settle()
            works = self._scheduler.plan()
            if works:
                self._run(works)
            else:
                self._stepper.settle()
        except Exception as error:
            # What the device left half done cannot be trusted, so none of it is stored.
            planned = [work.sequence for work in works] or list(self._scheduler.running)
            for sequence in list(self._scheduler.running):
                if sequence in planned or sequence.in_flight:
                    self._fail(sequence, error, keep=False)
            self._distrust_store()

    def background(self) -> float | None:
        """Do one short piece of cache work. Returns the seconds until the next, if one is left."""
        self._settle_leftover()
        if self.disk and self.disk.overdue:
            return self.disk.save(self.store) or 0
        if self._rebuild():
            return 0
        return self.disk.save(self.store) if self.disk else None

    def _rebuild(self) -> bool:
        """False if there is nothing to rebuild."""
        try:
            claimed = self._rebuilds.resume()
            if claimed is None:
                return False
            job, checkpoint = claimed
            tokens = self._pace.chunk(BACKGROUND_SECONDS, job.reached)
            self._stepper.prefill(checkpoint, tokens, self._rebuilds.wanted_marks(job))
        except Exception:
            log.exception("A rebuild failed; the next turn will prefill for itself")
            self._rebuilds.drop_oldest()
            return True
        self._rebuilt += checkpoint.cache.length - job.reached
        job.reached = checkpoint.cache.length
        checkpoint.thin(self._budget.marks, job.marks)
        self.store.put(checkpoint)
        return True

    def rest(self) -> None:
        device.release_pool()

    def close(self) -> None:
        for sequence in (*self._scheduler.running, *self._scheduler.waiting):
            self._fail(sequence, EngineError("the engine is shutting down"))
        self._settle_leftover()
        if self.disk:
            self.disk.close(self.store)

    def status(self) -> Status:
        running = self._scheduler.running
        return Status(
            running=len(running),
            waiting=len(self._scheduler.waiting),
            rebuilds_queued=len(self._rebuilds),
            checkpoints=len(self.store),
            budget_bytes=self._budget.total,
            weight_bytes=self._budget.weights,
            live_bytes=sum(sequence.reserved_bytes for sequence in running),
            checkpoint_bytes=self.store.nbytes,
            disk_bytes=self.disk.shelf.nbytes if self.disk else 0,
            gpu_bytes=device.gpu_bytes(),
            forwarded_tokens=self._stepper.forwarded,
            rebuilt_tokens=self._rebuilt,
            rebuilt_tokens_used=self.store.prefetched_used,
            rebuilt_tokens_wasted=self.store.prefetched_wasted,
        )

    def _admit(self) -> None:
        for sequence in self._scheduler.admissible():
            try:
                resume = self._scheduler.admit(sequence)
            except Exception as error:
                self._fail(sequence, error, keep=False)
                continue
            if resume is None:
                return
            self._guard(sequence, partial(sequence.start, resume))

    def _settle_leftover(self) -> None:
        """With overlap, the last reply to end leaves a step in flight."""
        try:
            self._stepper.settle()
        except Exception:
            log.exception("A step failed after its reply had ended")
            self._distrust_store()

    def _distrust_store(self) -> None:
        # A reply that has just ended was stored with a step in flight. The likeliest cause is
        # lack of memory, so more than that one is let go.
        self.store.shrink(0)

    def _should_catch_up(self) -> bool:
        if not self._stepper.is_ahead:
            return False
        running = self._scheduler.running
        # Without its token in flight, a preempted sequence could resume only at an earlier mark.
        if not all(sequence.is_reserved for sequence in running):
            return True
        return bool(self._drafting and self._drafting.is_worthwhile(running))

    def _run(self, works: list[Work]) -> None:
        if self._drafting is None:
            self._forward(works)
            return
        works = self._drafting.extend(works)
        with self._drafting.timing(works, self._stepper.is_steady):
            self._forward(works)

    def _forward(self, works: list[Work]) -> None:
        try:
            step = self._stepper.build(works)
        except Exception as error:
            # Nothing has run, so each cache is still sound up to its last mark.
            for work in works:
                assert work.sequence.checkpoint is not None
                cache = work.sequence.checkpoint.cache
                cache.rewind(cache.sound_mark(len(work.sequence.tokens)))
                self._fail(work.sequence, error)
            return
        self._stepper.run(works, step)

    def _guard(self, sequence: Sequence, call: Callable[[], object]) -> None:
        if sequence.checkpoint is None:
            return
        try:
            call()
        except Exception as error:
            self._fail(sequence, error)
            return
        if sequence.reason is not None:
            self._finish(sequence)

    def _finish(self, sequence: Sequence) -> None:
        try:
            sequence.listener.finish(sequence.outcome())
        except Exception as error:
            self._fail(sequence, error)
            return
        self._scheduler.release(sequence)

    def _fail(self, sequence: Sequence, error: Exception, keep: bool = True) -> None:
        if not isinstance(error, Ds4Error):
            log.error("Request %d failed", sequence.number, exc_info=error)
            error = EngineError(f"generation failed: {type(error).__name__}")
        try:
            sequence.listener.fail(error)
        except Exception:
            log.exception("Request %d could not be told of its failure", sequence.number)
        self._scheduler.release(sequence, keep)
