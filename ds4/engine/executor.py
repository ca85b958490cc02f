"""Runs a step's work through the model, and gives a result or an error for each sequence."""

import logging
import time
from collections.abc import Generator, Iterator

import mlx.core as mx

from ds4.cache.checkpoint import Checkpoint
from ds4.engine.batch import BACKGROUND_SECONDS, ChunkSizer, StepTiming, Work
from ds4.engine.drafts.verification import next_row, verify
from ds4.engine.request import Token
from ds4.engine.sampling.sampler import Drawn, Scores, draw, reads_history
from ds4.engine.sequence import Failure, Prefilled, Result, Sampled, Sequence
from ds4.model.forward.images import PromptImages
from ds4.model.forward.runner import Runner
from ds4.model.forward.span import Span, Step
from ds4.tokens import Tokens

log = logging.getLogger(__name__)


class Executor:
    """With `overlap`, a decode step is queued before the tokens of the step before it are read.

    The device then does not wait for Python. The price is that a reply which ends by itself has
    one more pass in flight, on its own last token.
    """

    def __init__(self, runner: Runner, chunks: ChunkSizer, overlap: bool) -> None:
        self._runner = runner
        self._chunks = chunks
        self._overlap = overlap
        self._in_flight: Drawn | None = None
        self._layout_seconds = 0.0
        self.forwarded_tokens = 0
        self.timing = StepTiming()
        """Of the latest step."""

    @property
    def is_ahead(self) -> bool:
        """Whether tokens are in flight."""
        return self._in_flight is not None

    def execute(self, batch: list[Work]) -> Iterator[Result]:
        """Yield each result as soon as it is known. An empty batch reads the tokens in flight.

        The caller must apply a result before it asks for the next, because penalties, grammars
        and drafts depend on the token before. Errors are yielded, never raised.
        """
        started, earlier = time.perf_counter(), self._in_flight
        try:
            yield from self._run(batch) if batch else self._read_tokens()
        except Exception as error:
            self._in_flight = None
            affected = [each.sequence for each in (*batch, *(earlier.rows if earlier else ()))]
            if all(sequence.has_ended for sequence in affected):
                log.exception("A step failed after its reply had ended")
            for sequence in dict.fromkeys(affected):
                yield Failure(sequence, error, on_device=True)
        seconds = time.perf_counter() - started
        self.timing = StepTiming(seconds, self._layout_seconds, earlier is not None, self.is_ahead)

    def prefill(self, checkpoint: Checkpoint, tokens: Tokens, images: PromptImages | None) -> None:
        """Compute one short chunk of `tokens` on a checkpoint that no request is waiting for."""
        started, cache = time.perf_counter(), checkpoint.cache
        end = cache.length + self._chunks.chunk(BACKGROUND_SECONDS, cache.length)
        chunk = tokens[cache.length : images.span_end(cache.length, end) if images else end]
        self.forwarded_tokens += len(chunk)
        cache.grow(len(tokens))
        step = self._runner.forward([_chain(checkpoint, chunk, 0, images)])
        mx.eval(step.state)
        checkpoint.keep(step.marks[0])
        self._chunks.record(len(chunk), time.perf_counter() - started)

    def _run(self, batch: list[Work]) -> Iterator[Result]:
        started = time.perf_counter()
        try:
            spans = self._spans(batch)
            self.forwarded_tokens += sum(map(len, spans))
            step = self._runner.forward(spans)
        except Exception as error:
            yield from self._abandon(batch, error)
            return
        self._layout_seconds = time.perf_counter() - started
        has_drafts = any(work.draft for work in batch)
        if self.is_ahead and (has_drafts or any(reads_history(work.sequence) for work in batch)):
            # The device works on this pass while the host reads the tokens of the one before.
            mx.async_eval(step.state if step.logits is None else step.logits)
            yield from self._read_tokens()
        if has_drafts:
            yield from verify(batch, step, self._runner.ops)
            return

        drawn = yield from self._sample(batch, spans, step)
        # An array named here is held until the step ends, and the next step would have to copy
        # it to write to it. So the caches are not named: the tokens depend on them anyway.
        mx.async_eval(drawn.arrays() if drawn else [])
        yield from self._read_tokens()
        self._in_flight = drawn
        for row in drawn.rows if drawn else ():
            row.sequence.in_flight = row.sequence.awaits(row.position)
        for work, marks in zip(batch, step.marks, strict=True):
            if marks and work.sequence.checkpoint:
                work.sequence.checkpoint.keep(marks)
        if prefills := [work for work in batch if not work.is_decode]:
            mx.eval(step.state)
            tokens = sum(work.tokens for work in prefills)
            self._chunks.record(tokens, time.perf_counter() - started)
            yield from self._report_prefills(batch, spans, step)
        if prefills or not self._overlap:
            yield from self._read_tokens()

    def _spans(self, batch: list[Work]) -> list[Span]:
        queued = self._queued_tokens()
        spans = []
        for work in batch:
            sequence, checkpoint = work.sequence, work.sequence.checkpoint
            assert checkpoint is not None
            cache = checkpoint.cache
            tokens: Tokens | list[int] | mx.array
            tokens = (
                queued[sequence] if sequence.in_flight else sequence.tokens[work.start : work.end]
            )
            if draft := work.draft:
                if isinstance(tokens, mx.array):
                    tokens = mx.concatenate([tokens, mx.array(list(draft.tokens), tokens.dtype)])
                else:
                    tokens = [*tokens, *draft.tokens]
                stops = range(1, len(tokens)) if cache.stateful else ()
                spans.append(
                    Span(cache, tokens, len(tokens), stops, draft.parents, sequence.images)
                )
                continue
            if work.tokens > 1:
                cache.grow(len(sequence.tokens))
            logits = work.tokens if sequence.is_scoring else int(work.samples)
            spans.append(_chain(checkpoint, tokens, logits, sequence.images))
        return spans

    def _queued_tokens(self) -> dict[Sequence, mx.array]:
        """Each sequence's token in flight, as an array that the next pass can be built on."""
        if self._in_flight is None:
            return {}
        rows, tokens = self._in_flight.rows, self._in_flight.tokens
        parts = mx.split(tokens, len(rows)) if len(rows) > 1 else [tokens]
        return {row.sequence: part for row, part in zip(rows, parts, strict=True)}

    def _abandon(self, batch: list[Work], error: Exception) -> Iterator[Result]:
        """The pass could not be laid out. Nothing has run, so each cache is sound up to a mark."""
        for work in batch:
            assert work.sequence.checkpoint is not None
            cache = work.sequence.checkpoint.cache
            cache.rewind(cache.sound_mark(work.start))
        yield from self._read_tokens()
        yield from (Failure(work.sequence, error) for work in batch)

    def _sample(
        self, batch: list[Work], spans: list[Span], step: Step
    ) -> Generator[Result, None, Drawn | None]:
        """Queue one draw for the batch. A sequence whose own settings raise is left out of it."""
        works, end = {}, 0
        for work, span in zip(batch, spans, strict=True):
            end += span.logits
            if work.samples:
                works[end - 1] = work
        if not works:
            return None
        try:
            return self._draw(step, works)
        except Exception:
            # A sequence that fails must first get the token that its cache already holds.
            yield from self._read_tokens()
            for index, work in list(works.items()):
                try:
                    self._draw(step, {index: work})
                except Exception as error:
                    del works[index]
                    yield Failure(work.sequence, error)
            return self._draw(step, works) if works else None

    def _draw(self, step: Step, works: dict[int, Work]) -> Drawn:
        """`works` is keyed by each one's row of the logits."""
        assert step.logits is not None
        logits = step.logits if len(works) == len(step.logits) else step.logits[mx.array([*works])]
        rows = [next_row(work.sequence, work.end) for work in works.values()]
        return draw(logits, rows, self._runner.ops)

    def _report_prefills(
        self, batch: list[Work], spans: list[Span], step: Step
    ) -> Iterator[Result]:
        row = 0
        for work, span in zip(batch, spans, strict=True):
            if work.sequence.is_scoring:
                assert step.logits is not None
                yield Prefilled(work.sequence, _score_prompt(work, step.logits[row:]))
            elif not work.is_decode:
                yield Prefilled(work.sequence)
            row += span.logits

    def _read_tokens(self) -> Iterator[Result]:
        """Wait for the tokens in flight, if there are any."""
        drawn, self._in_flight = self._in_flight, None
        if drawn is None:
            return
        for row, token in zip(drawn.rows, drawn.read(), strict=True):
            sequence = row.sequence
            if sequence.in_flight:
                sequence.in_flight = False
                if sequence.has_sampled:
                    sequence.drafts = sequence.drafts.after()
                yield Sampled(sequence, token)


def _chain(
    checkpoint: Checkpoint,
    tokens: "Tokens | list[int] | mx.array",
    logits: int,
    images: PromptImages | None,
) -> Span:
    """A span without a draft, which stops for the marks that the checkpoint wants."""
    cache, stops = checkpoint.cache, checkpoint.stops(len(tokens))
    if images:
        stops = [stop for stop in stops if images.may_cut(cache.length + stop)]
    return Span(cache, tokens, logits, stops, images=images)


def _score_prompt(work: Work, logits: mx.array) -> list[Token]:
    """The log-probability of each prompt token that follows one of the work's."""
    sequence = work.sequence
    # After a preemption it may have resumed before the last token that was scored.
    first, end = max(work.start, sequence.scored), min(work.end, sequence.prompt_length - 1)
    if first >= end:
        return []
    tokens = mx.array(sequence.tokens[first + 1 : end + 1].tolist(), mx.uint32)
    tops = [sequence.request.prompt_logprobs or 0] * len(tokens)
    return Scores.of(logits[first - work.start : end - work.start], tokens, tops).read()
