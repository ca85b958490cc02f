"""Adds drafts to decode steps, and tells the cost gate what those steps really cost."""

import logging
import math
from dataclasses import replace
from functools import partial

from ds4.cache.budget import Budget
from ds4.engine.batch import StepTiming, Work
from ds4.engine.sampling.sampler import draw_for
from ds4.model.forward.runner import Runner
from ds4.speculate.calibration import measure_curve
from ds4.speculate.drafter import Context, Drafter
from ds4.speculate.gate import CostGate, Load
from ds4.speculate.speculator import Candidate, Speculator

log = logging.getLogger(__name__)

_NEGLIGIBLE_LOOK_SECONDS = 0.08
"""A look costs the host about 0.2 ms, which is a quarter of a percent of this much decoding."""


class Drafting:
    def __init__(
        self, drafters: list[Drafter], runner: Runner, budget: Budget, tree_budget: int
    ) -> None:
        if tree_budget and not runner.can_branch():
            log.info("This model's cache cannot branch, so drafts are chains")
            tree_budget = 0
        self._tree_budget = tree_budget
        self._most_rows = partial(budget.draft_rows, replays=runner.captures)
        self._gate = CostGate(measure_curve(runner, self._most_rows(1)))
        self._speculator = Speculator(drafters, self._gate)
        self._steps_since_look = 0
        self._misses = 0
        """How many looks in a row have found no draft that pays."""
        self._unsettled: tuple[Load, int, float] | None = None
        """A draft step that emptied the pipeline: its load, its rows and its cost so far."""

    def add_drafts(self, batch: list[Work]) -> list[Work]:
        """The batch with drafts, or an empty one if a drafter needs the tokens in flight.

        A step with prefill in it has no compute to spare, and gets none.
        """
        if not _is_decode(batch):
            self._misses = 0
            return batch
        self._steps_since_look += 1
        if self._misses and self._steps_since_look < self._steps_between_looks(batch):
            return batch
        self._steps_since_look = 0
        most_rows = self._most_rows(len(batch)) // len(batch)
        candidates = [self._candidate(work, most_rows) for work in batch]
        drafts = self._speculator.draft(candidates, _load(batch))
        if drafts is None:
            return []
        if not any(drafts):
            self._misses += 1
            return batch
        self._misses = 0
        return [replace(work, draft=draft) for work, draft in zip(batch, drafts, strict=True)]

    def record(self, batch: list[Work], timing: StepTiming) -> None:
        """With overlap, a draft is also charged for refilling the pipeline that it emptied."""
        if not _is_decode(batch):
            self._unsettled = None
            return
        load, rows = _load(batch), sum(len(work.draft or ()) for work in batch)
        if rows and timing.began_ahead:
            # This step also waited for the plain pass before it.
            self._unsettled = load, rows, timing.seconds - (self._gate.plain_seconds(load) or 0)
        elif timing.began_ahead or not timing.ended_ahead:
            stall_seconds = timing.layout_seconds if timing.ended_ahead else 0.0
            self._gate.record(load, rows, timing.seconds, stall_seconds)
        elif self._unsettled:
            (load, rows, seconds), self._unsettled = self._unsettled, None
            self._gate.record(load, rows, seconds + timing.seconds)

    def _steps_between_looks(self, batch: list[Work]) -> int:
        """The longer nothing pays, the rarer the looks, until their cost no longer matters.

        A batch also spends no more on them than one sequence does.
        """
        plain_seconds = self._gate.plain_seconds(_load(batch)) or _NEGLIGIBLE_LOOK_SECONDS
        ample = math.ceil(_NEGLIGIBLE_LOOK_SECONDS / plain_seconds)
        return len(batch) * min(1 + self._misses**2 // 12, ample)

    def _candidate(self, work: Work, most_rows: int) -> Candidate:
        sequence = work.sequence
        assert sequence.checkpoint is not None
        sequence.lanes = sequence.lanes or self._speculator.lanes()
        limit = min(sequence.free_tokens - 1, sequence.reserved_tokens - work.end - 1, most_rows)
        draw = partial(draw_for, sequence)
        shift = sequence.images.shift(work.start) if sequence.images else 0
        request, cache, keys = sequence.request, sequence.checkpoint.cache, sequence.input.keys
        forced = sequence.listener.inevitable if request.constrained else list
        context = Context(keys, cache, draw, self._tree_budget, shift, request.sources, forced)
        return Candidate(sequence.lanes, context, limit, int(sequence.in_flight))


def _is_decode(batch: list[Work]) -> bool:
    return bool(batch) and all(work.is_decode for work in batch)


def _load(batch: list[Work]) -> Load:
    return Load(len(batch), sum(work.start for work in batch))
