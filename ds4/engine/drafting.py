"""Adds drafts to decode steps."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

from ds4.engine.budget import Budget
from ds4.engine.sampler import draw_for
from ds4.engine.scheduler import Work
from ds4.engine.sequence import Sequence
from ds4.model.forward.runner import Runner
from ds4.speculate.calibration import measure_curve
from ds4.speculate.drafter import Context, Drafter
from ds4.speculate.gate import CostGate, Load
from ds4.speculate.speculator import Candidate, Speculator

log = logging.getLogger(__name__)


class Drafting:
    def __init__(
        self, drafters: list[Drafter], runner: Runner, budget: Budget, tree_budget: int
    ) -> None:
        if tree_budget and not runner.can_branch():
            log.info("This model's cache cannot branch, so drafts are chains")
            tree_budget = 0
        self._tree_budget = tree_budget
        self._most_rows = budget.draft_rows
        self._speculator = Speculator(drafters, CostGate(measure_curve(runner, self._most_rows)))
        self._steps_to_skip = 0

    def is_worthwhile(self, running: list[Sequence]) -> bool:
        """Whether to wait for the tokens in flight, since a draft can only follow a known one."""
        if not self._is_due(running):
            return False
        worthwhile = self._speculator.is_worthwhile(self._candidates(running), _load(running))
        self._schedule_next_look(running, worthwhile)
        return worthwhile

    def extend(self, works: list[Work]) -> list[Work]:
        sequences = [work.sequence for work in works]
        if any(sequence.in_flight for sequence in sequences) or not self._is_due(sequences):
            return works
        drafts = self._speculator.draft(self._candidates(sequences), _load(sequences))
        self._schedule_next_look(sequences, any(drafts))
        return [
            replace(work, draft=draft) if draft else work
            for work, draft in zip(works, drafts, strict=True)
        ]

    @contextmanager
    def timing(self, works: list[Work], steady: bool) -> Iterator[None]:
        """Tells the gate what the step inside cost."""
        sequences = [work.sequence for work in works]
        rows = sum(len(work.draft or ()) for work in works)
        telling = (steady or rows) and all(map(_is_decoding, sequences))
        load, started = _load(sequences), time.perf_counter()
        yield
        if telling:
            self._speculator.gate.record(load, rows, time.perf_counter() - started)

    def _is_due(self, sequences: list[Sequence]) -> bool:
        """A step with prefill in it has no compute to spare."""
        if not sequences or not all(map(_is_decoding, sequences)):
            return False
        self._steps_to_skip = min(self._steps_to_skip, len(sequences) - 1) - 1
        return self._steps_to_skip < 0

    def _schedule_next_look(self, sequences: list[Sequence], found: bool) -> None:
        # While nothing pays, a batch then spends no more on looking than one sequence does.
        self._steps_to_skip = 0 if found else len(sequences) - 1

    def _candidates(self, sequences: list[Sequence]) -> list[Candidate]:
        candidates = []
        for sequence in sequences:
            assert sequence.checkpoint is not None
            sequence.lanes = sequence.lanes or self._speculator.lanes()
            limit = min(
                sequence.room - 1,
                sequence.reserved_tokens - len(sequence.tokens) - 1,
                self._most_rows // len(sequences),
            )
            draw = partial(draw_for, sequence)
            context = Context(sequence.tokens, sequence.checkpoint.cache, draw, self._tree_budget)
            candidates.append(Candidate(sequence.lanes, context, limit))
        return candidates


def _load(sequences: list[Sequence]) -> Load:
    return Load(len(sequences), sum(sequence.computed for sequence in sequences))


def _is_decoding(sequence: Sequence) -> bool:
    return sequence.generated > 0 and sequence.uncomputed == 1
