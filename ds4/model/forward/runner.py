"""Runs spans through the model."""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import pairwise
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models.cache import make_prompt_cache

from ds4.kernels.ops import Ops
from ds4.model.architectures.heads.head import Head
from ds4.model.forward import probe
from ds4.model.forward.hooks import Hooks, Taps
from ds4.model.forward.probe import Packing
from ds4.model.forward.recurrence import Recurrence
from ds4.model.forward.span import LONGEST_PACKED, Span, Step
from ds4.model.forward.views import Batch
from ds4.model.state.cache import Mark, SequenceCache
from ds4.model.state.layer_state import State, StatesAtStops, Window


class Runner:
    def __init__(self, model: nn.Module, ops: Ops) -> None:
        """Hooks into the model, whose weights must be final, and probes how it may be batched."""
        self.ops = ops
        self.model: Any = model
        self._hooks = Hooks(model, ops)
        self.head: Head | None = None
        self.packing = Packing.NONE
        self.captures = False
        """Whether recurrent state is stacked, and one pass can give marks inside a span."""

        stock = probe.run_stock(self)
        self.vocabulary = stock.logits.shape[-1]
        self._unread = stock.unread
        cache = self.new_cache()
        # The graph has every size, so it is not evaluated.
        self.model(mx.array([probe.TOKENS]), cache=cache.layers)
        self.footprint = cache.footprint()
        self._quantized = any(part.quantized for part in cache.growing)
        # Free this cache before the next probe allocates one, to keep peak memory down.
        del cache
        self.packing_error = probe.choose_packing(self, stock.logits)
        """How far packed logits were from stock ones, as a share of their spread."""

    def agree(self, holds: bool) -> bool:
        """Whether something holds in every process that runs a part of the model."""
        return holds

    def new_cache(self) -> SequenceCache:
        make_head = list if self.head is None else self.head.make_cache
        return SequenceCache(partial(make_prompt_cache, self.model), self.ops, make_head)

    def attach(self, head: Head) -> None:
        """Every pass then fills the head's layers too. Caches made earlier must not be used."""
        assert self.head is None, "a runner takes only one head"
        self.head, self._taps = head, Taps(self.model, head.taps)
        cache = self.new_cache()
        step = self.forward([Span(cache, probe.TOKENS)])
        mx.eval(step.logits)
        self._unread |= probe.unread_arrays(cache)
        # A head that does not fit its target must fail now, and not in a request.
        mx.eval(step.state)
        self.footprint = cache.footprint()

    def forward(self, spans: Sequence[Span]) -> Step:
        """Lays out the spans' passes, and moves their caches on. Evaluates nothing of them.

        If this raises, each cache is good only for a rewind to one of its marks.
        """
        steps = [step for group in self._groups(spans) for step in self._run(group)]
        caches = [span.cache for span in spans]
        logits = _concatenate([step.logits for step in steps])
        if logits is not None and self._unread:
            logits = mx.depends(logits, self._unread_arrays(caches))
        return Step(logits, [marks for step in steps for marks in step.marks], caches)

    def can_branch(self) -> bool:
        """Whether a span may be a tree. Windows and recurrent state would mix its branches."""
        if self.packing is not Packing.ROUTED or self.new_cache().stateful:
            return False
        return probe.trees_match(self)

    def _unread_arrays(self, caches: Sequence[SequenceCache]) -> list[mx.array]:
        arrays = []
        for cache in caches:
            for part, index in self._unread:
                own = cache.parts[part].arrays()
                arrays += own if index is None else own[index : index + 1]
        return arrays

    def _groups(self, spans: Sequence[Span]) -> Iterator[list[Span]]:
        group: list[Span] = []
        for span in spans:
            if len(span) <= LONGEST_PACKED and not self._cuts(span) and self._packs:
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
        """Where a span must be cut into separate passes.

        That is at marks which one pass cannot give, and before the rows that need logits if the
        output head would otherwise run on all of a long span.
        """
        cuts = set(span.stops if span.cache.stateful and not self.captures else ())
        if not (self._packs and self._hooks.picks_rows) and len(span) > LONGEST_PACKED:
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
                        images=span.images,
                    )
                ]
            )
            for start, end in pairwise([0, *cuts, len(span)])
        ]
        marks = [mark for step in steps for mark in step.marks[0]]
        yield Step(_concatenate([step.logits for step in steps]), [marks], [span.cache])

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
        if self.captures and spans[0].cache.recurrent.caches:
            self._hooks.recurrence = Recurrence(batch)
        self._hooks.rows = rows if picks else None
        try:
            inputs: dict[str, Any] = {}
            if batch.images:
                tokens = batch.images.splice(tokens)
                inputs["input_embeddings"] = batch.images.embeddings
            cache = spans[0].cache.layers if self._is_stock(batch) else batch.views()
            logits = self.model(tokens, cache=cache, **inputs).flatten(0, 1)
        finally:
            self._hooks.rows = self._hooks.recurrence = None
        if self.head is not None:
            self.head.fill(batch, tokens, self._taps.take())
        if rows is not None and not picks:
            logits = logits[rows]
        for span in spans:
            span.cache.length += len(span)
        marks = [_marks(span, batch) for span in spans]
        return Step(logits if wanted else None, marks, [span.cache for span in spans])

    def _is_stock(self, batch: Batch) -> bool:
        """Whether the model gets a lone sequence's own caches, and no views."""
        routed = self.ops.attends_alone or self._quantized or not batch.is_plain
        return not (batch.packed or (batch.routes and routed))


def _tokens(spans: Sequence[Span]) -> mx.array:
    if not any(isinstance(span.tokens, mx.array) for span in spans):
        return mx.array([token for span in spans for token in span.tokens], mx.uint32)
    parts = [
        span.tokens if isinstance(span.tokens, mx.array) else mx.array(list(span.tokens), mx.uint32)
        for span in spans
    ]
    return mx.concatenate(parts) if len(parts) > 1 else parts[0]


def _marks(span: Span, batch: Batch) -> list[Mark]:
    cache, stops = span.cache, span.inner_stops
    marks = []
    if stops:
        # The next write changes a window, so its snapshots cannot wait until they are needed.
        layers: list[StatesAtStops] = [
            [part.snapshot(len(span) - stop) for stop in stops]
            if isinstance(part, Window)
            else batch.captured[id(part.cache)]
            for part in cache.stateful
        ]
        start = cache.length - len(span)
        marks = [Mark(start + stop, partial(_states, layers, at)) for at, stop in enumerate(stops)]
    return [*marks, cache.mark()] if len(stops) < len(span.stops) else marks


def _states(layers: Sequence[StatesAtStops], index: int) -> tuple[State, ...]:
    return tuple(layer[index] for layer in layers)


def _concatenate(parts: Sequence[mx.array | None]) -> mx.array | None:
    present = [part for part in parts if part is not None]
    if len(present) > 1:
        return mx.concatenate(present)
    return present[0] if present else None
