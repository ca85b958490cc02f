"""Runs spans through the model."""

import logging
from collections.abc import Iterator, Sequence
from enum import Enum
from functools import partial
from itertools import pairwise
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models.cache import make_prompt_cache

from ds4.kernels.ops import Ops
from ds4.model.architectures.heads.head import Head
from ds4.model.forward.hooks import Hooks, Taps
from ds4.model.forward.span import Span, Step
from ds4.model.forward.views import Batch
from ds4.model.state.cache import Mark, SequenceCache
from ds4.model.state.layer_state import Window
from ds4.model.state.quantized import finely_quantized

log = logging.getLogger(__name__)

_LONGEST_PACKED = 64
"""A longer span fills the hardware by itself, and is faster in the stock layout."""

_PROBE = ((11, 23, 37, 41), (53, 7, 19))
_PROBE_TOLERANCE = 0.1
"""Of the logits' spread. On SmolLM2, rounding in 16 bits gives 0.03, and missing context 0.8."""


class Packing(Enum):
    ROUTED = "packed, with attention per sequence"
    SPLIT = "packed, with each mixer per sequence"
    NONE = "one sequence at a time"


class Runner:
    def __init__(self, model: nn.Module, ops: Ops) -> None:
        self.ops = ops
        self.model: Any = model
        self._hooks = Hooks(model)
        self.head: Head | None = None
        self._captures = False
        """Whether one pass can give every layer's state inside a span."""
        self.packing = Packing.NONE

        expected = mx.concatenate(
            [
                self.model(mx.array([tokens]), cache=self._probe_cache().layers)[0, -2:]
                for tokens in _PROBE
            ]
        )
        mx.eval(expected)
        self.vocabulary = expected.shape[-1]
        cache = self.new_cache()
        # The graph has every size, so it is not evaluated.
        self.model(mx.array([_PROBE[0]]), cache=cache.layers)
        self.footprint = cache.footprint()
        self._quantized = any(part.quantized for part in cache.growing)
        del cache  # Or it and the next probe's would set the process's peak memory.
        for self.packing in (Packing.ROUTED, Packing.SPLIT, Packing.NONE):
            if self.packing is Packing.NONE or self._reproduces(expected):
                break

    def new_cache(self) -> SequenceCache:
        make_head = list if self.head is None else self.head.make_cache
        return SequenceCache(partial(make_prompt_cache, self.model), self.ops, make_head)

    def attach(self, head: Head) -> None:
        """Every pass then fills the head's layers too. Earlier caches lack them, and are void."""
        assert self.head is None, "a cache has room for one head"
        self.head, self._taps = head, Taps(self.model, head.taps)
        cache = self.new_cache()
        mx.eval(self.forward([Span(cache, _PROBE[0], 0)]).state)
        self.footprint = cache.footprint()

    def forward(self, spans: Sequence[Span]) -> Step:
        """If this raises, each cache is good only for a rewind to one of its marks."""
        steps = [step for group in self._groups(spans) for step in self._run(group)]
        return Step(
            _concatenate([step.logits for step in steps]),
            [marks for step in steps for marks in step.marks],
            [array for span in spans for array in span.cache.arrays()],
        )

    def can_branch(self) -> bool:
        """Whether a span may be a tree. State that folds tokens together cannot tell rows apart."""
        if self.packing is not Packing.ROUTED or self.new_cache().stateful:
            return False
        root, stray, *rest = _PROBE[0]
        try:
            tree = self._pass([Span(self.new_cache(), [root, stray, *rest], 2, (), [0, 0, 2])])
            chain = self._pass([Span(self.new_cache(), [root, *rest], 2)])
            assert tree.logits is not None
            assert chain.logits is not None
            return bool(_errors(tree.logits, chain.logits).min() < _PROBE_TOLERANCE)
        except Exception as error:
            log.debug("No draft trees: %r", error)
            return False

    def _groups(self, spans: Sequence[Span]) -> Iterator[list[Span]]:
        group: list[Span] = []
        for span in spans:
            if len(span) <= _LONGEST_PACKED and not self._cuts(span) and self._packs:
                group.append(span)
                continue
            if group:
                yield group
            yield [span]
            group = []
        if group:
            yield group

    @property
    def _packs(self) -> bool:
        return self.packing is not Packing.NONE

    def _cuts(self, span: Span) -> list[int]:
        """Where a span must be cut into separate passes."""
        cuts = set(span.stops if span.cache.stateful and not self._captures else ())
        if not (self._packs and self._hooks.picks_rows) and len(span) > _LONGEST_PACKED:
            cuts.add(len(span) - span.logits)
        return sorted(cuts - {0, len(span)})

    def _run(self, spans: list[Span]) -> Iterator[Step]:
        cuts = self._cuts(spans[0])
        if not cuts:
            yield self._pass(spans)
            return
        (span,) = spans
        steps = [
            self._pass(
                [
                    Span(
                        span.cache,
                        span.tokens[start:end],
                        max(0, end - max(start, len(span) - span.logits)),
                        [stop - start for stop in span.stops if start < stop <= end],
                    )
                ]
            )
            for start, end in pairwise([0, *cuts, len(span)])
        ]
        marks = [mark for step in steps for mark in step.marks[0]]
        yield Step(_concatenate([step.logits for step in steps]), [marks], [])

    def _pass(self, spans: list[Span]) -> Step:
        batch = Batch(spans, self.ops, routes=self.packing is Packing.ROUTED)
        tokens = _tokens(spans)
        tokens = tokens[:, None] if batch.packed else tokens[None]
        wanted = [
            row
            for span, (_, end) in zip(spans, batch.bounds, strict=True)
            for row in range(end - span.logits, end)
        ]
        rows = mx.array(wanted) if 0 < len(wanted) < tokens.size else None
        picks = self._packs and self._hooks.picks_rows
        self._hooks.rows = rows if picks else None
        try:
            logits = self.model(
                tokens, cache=spans[0].cache.layers if self._is_stock(batch) else batch.views()
            ).flatten(0, 1)
        finally:
            self._hooks.rows = None
        if self.head is not None:
            self.head.fill(batch, tokens, self._taps.take())
        if rows is not None and not picks:
            logits = logits[rows]
        for span in spans:
            span.cache.length += len(span)
        return Step(logits if wanted else None, [_marks(span, batch) for span in spans], [])

    def _is_stock(self, batch: Batch) -> bool:
        span = batch.spans[0]
        if batch.packed or (batch.routes and (self.ops.attends_alone or self._quantized)):
            return False
        return not (
            span.stops and span.stops[0] < len(span) and span.cache.stateful and self._captures
        )

    def _probe_cache(self) -> SequenceCache:
        """Rounding flips the codes of a 4-bit cache, which would look like a fault."""
        return SequenceCache(lambda: finely_quantized(make_prompt_cache(self.model)), self.ops)

    def _reproduces(self, expected: mx.array) -> bool:
        """A model that mixes tokens where we do not look would be silently wrong when packed."""
        caches = [self._probe_cache() for _ in _PROBE]
        pairs = list(zip(caches, _PROBE, strict=True))
        try:
            passes = [
                self._pass([Span(cache, tokens[part]) for cache, tokens in pairs]).logits
                for part in (slice(None, -1), slice(-1, None))
            ]
            rows = [logits for logits in passes if logits is not None]
            actual = mx.stack(rows, axis=1).flatten(0, 1)
            # One row may be off: a near tie in an expert router can fall either way.
            matches = bool(mx.sort(_errors(actual, expected))[-2] < _PROBE_TOLERANCE)
            if matches:
                self._captures = self._can_capture()
        except Exception as error:
            log.debug("Not %s: %r", self.packing.value, error)
            return False
        return matches

    def _can_capture(self) -> bool:
        cache = self.new_cache()
        batch = Batch([Span(cache, [0])], self.ops, routes=self.packing is Packing.ROUTED)
        self.model(mx.array([[0]]), cache=batch.views())
        return all(
            isinstance(part, Window) or id(part.cache) in batch.captured for part in cache.stateful
        )


def _errors(actual: mx.array, expected: mx.array) -> mx.array:
    expected = expected.astype(mx.float32)
    difference = actual - expected
    # In a trained model, rounding mostly shifts all logits alike, which changes no probability.
    difference -= difference.mean(axis=-1, keepdims=True)
    return mx.abs(difference).mean(axis=-1) / expected.std(axis=-1)


def _tokens(spans: Sequence[Span]) -> mx.array:
    if not any(isinstance(span.tokens, mx.array) for span in spans):
        return mx.array([token for span in spans for token in span.tokens], mx.uint32)
    parts = [
        span.tokens if isinstance(span.tokens, mx.array) else mx.array(list(span.tokens), mx.uint32)
        for span in spans
    ]
    return mx.concatenate(parts) if len(parts) > 1 else parts[0]


def _marks(span: Span, batch: Batch) -> list[Mark]:
    cache = span.cache
    marks = []
    for index, stop in enumerate(span.stops):
        back = len(span) - stop
        if back == 0:
            marks.append(cache.mark())
            continue
        states = tuple(
            part.snapshot(back)
            if isinstance(part, Window)
            else batch.captured[id(part.cache)][index]
            for part in cache.stateful
        )
        marks.append(Mark(cache.length - back, states))
    return marks


def _concatenate(parts: Sequence[mx.array | None]) -> mx.array | None:
    present = [part for part in parts if part is not None]
    if len(present) > 1:
        return mx.concatenate(present)
    return present[0] if present else None
