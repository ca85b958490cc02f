"""Runs a step's work through the model and hands the tokens to their sequences."""

import time
from collections.abc import Callable
from functools import partial

import mlx.core as mx

from ds4.cache.checkpoint import Checkpoint
from ds4.engine.chunk_sizer import ChunkSizer
from ds4.engine.marks import stops_within
from ds4.engine.sampler import Drawn, Row, draw, reads_history
from ds4.engine.scheduler import Work
from ds4.engine.sequence import Sequence
from ds4.engine.verification import draft_span, verifications
from ds4.model.forward.runner import Runner
from ds4.model.forward.span import Span, Step

Guard = Callable[[Sequence, Callable[[], object]], None]
"""Runs something that calls a sequence's listener, and ends the sequence if that ends it."""


class Executor:
    """With `overlap`, a decode step is queued before the one ahead of it is read.

    The device then never waits for Python. The price is that a reply which ends by itself has
    one more step in flight, on its own last token.
    """

    def __init__(self, runner: Runner, pace: ChunkSizer, guard: Guard, overlap: bool) -> None:
        self._runner = runner
        self._pace = pace
        self._guard = guard
        self._overlap = overlap
        self._in_flight: Drawn | None = None
        self._started = 0.0
        self.forwarded = 0

    @property
    def is_ahead(self) -> bool:
        """Whether tokens are in flight."""
        return self._in_flight is not None

    @property
    def is_steady(self) -> bool:
        """False when the next plain step will only be queued, and so seem to take no time."""
        return self.is_ahead or not self._overlap

    def build(self, works: list[Work]) -> Step:
        """Lay out the forward pass. Nothing runs yet."""
        self._started = time.perf_counter()
        spans = [self._span(work) for work in works]
        self.forwarded += sum(map(len, spans))
        return self._runner.forward(spans)

    def run(self, works: list[Work], step: Step) -> None:
        if any(work.draft for work in works):
            self.settle()
            for sequence, verify in verifications(works, step, self._runner.ops):
                self._guard(sequence, verify)
        else:
            self._run_plain(works, step)

    def _run_plain(self, works: list[Work], step: Step) -> None:
        sampling = [Row(work.sequence, work.sequence.computed) for work in works if work.samples]
        logits = step.logits
        if logits is not None and any(reads_history(row.sequence) for row in sampling):
            mx.async_eval(logits)
            self.settle()
            sampling = [self._constrain(row) for row in sampling]
        drawn = None if logits is None else draw(logits, sampling, self._runner.ops)
        mx.async_eval(drawn.arrays() if drawn else [], step.state)
        for work, marks in zip(works, step.marks, strict=True):
            if marks and (checkpoint := work.sequence.checkpoint):
                for mark in marks:
                    checkpoint.cache.keep(mark)
                checkpoint.thin(work.sequence.most_marks, work.sequence.favoured_marks)
        self.settle()

        self._in_flight = drawn
        for row in sampling:
            row.sequence.in_flight = _awaits(row)
        prefills = [work for work in works if work.tokens > 1 or not work.sequence.generated]
        if prefills:
            mx.eval(step.state)
            self._pace.record(
                sum(work.tokens for work in prefills), time.perf_counter() - self._started
            )
            for work in prefills:
                self._guard(work.sequence, work.sequence.report_progress)
        if prefills or not self._overlap:
            self.settle()

    def settle(self) -> None:
        """Read the tokens in flight, if any."""
        drawn, self._in_flight = self._in_flight, None
        if drawn is None:
            return
        for row, token in zip(drawn.rows, drawn.read(), strict=True):
            if row.sequence.in_flight and _awaits(row):
                row.sequence.in_flight = False
                self._guard(row.sequence, partial(row.sequence.accept_plain, token))

    def prefill(self, checkpoint: Checkpoint, tokens: int, marks: set[int]) -> None:
        """Advance a checkpoint that no request is waiting for."""
        started, cache = time.perf_counter(), checkpoint.cache
        chunk = checkpoint.tokens[cache.length : cache.length + tokens]
        stops = stops_within(marks, cache.length, len(chunk))
        self.forwarded += len(chunk)
        cache.grow(len(checkpoint.tokens))
        step = self._runner.forward([Span(cache, chunk, 0, stops)])
        mx.eval(step.state)
        for mark in step.marks[0]:
            cache.keep(mark)
        self._pace.record(len(chunk), time.perf_counter() - started)

    def _span(self, work: Work) -> Span:
        if work.draft:
            return draft_span(work, work.draft)
        sequence = work.sequence
        assert sequence.checkpoint is not None
        cache = sequence.checkpoint.cache
        stops = stops_within(sequence.wanted_marks, cache.length, work.tokens)
        if not sequence.in_flight:
            if work.tokens > 1:
                cache.grow(len(sequence.tokens))
            tokens = sequence.tokens[cache.length : cache.length + work.tokens]
            return Span(cache, tokens, int(work.samples), stops)
        assert self._in_flight is not None
        rows, queued = self._in_flight.rows, self._in_flight.tokens
        index = next(index for index, row in enumerate(rows) if row.sequence is sequence)
        return Span(cache, queued if len(rows) == 1 else queued[index : index + 1], 1, stops)

    def _constrain(self, row: Row) -> Row:
        masks = []
        if row.sequence.request.constrained and _awaits(row):
            self._guard(row.sequence, lambda: masks.append(row.sequence.listener.allowed()))
        return Row(row.sequence, row.position, *masks)


def _awaits(row: Row) -> bool:
    """A draw is void once its sequence has left, or forced tokens have taken its place."""
    return row.sequence.checkpoint is not None and len(row.sequence.tokens) == row.position
