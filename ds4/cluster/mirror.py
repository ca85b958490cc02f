"""Rank 0's runner and caches, which record each change for the followers to repeat.

An order is the name of a method of Follower, and its arguments. Caches and marks go by number.
"""

import itertools
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import mlx.core as mx
from mlx import nn
from mlx_lm.models.cache import RotatingKVCache, make_prompt_cache

from ds4.cluster.link import Link
from ds4.cluster.share import RankRunner
from ds4.kernels.ops import Ops
from ds4.model.forward.span import Span, Step
from ds4.model.state.cache import Mark, SequenceCache


class Orders:
    """Queues orders until the next pass or rest, so that a step costs one message."""

    def __init__(self, link: Link) -> None:
        self._link = link
        # The garbage collector may add to it from any thread.
        self._queue: deque[tuple[object, ...]] = deque()
        self._counter = itertools.count()
        self._numbers: weakref.WeakKeyDictionary[object, int] = weakref.WeakKeyDictionary()
        self._muted = False

    def add(self, *order: object) -> None:
        if not self._muted:
            self._queue.append(order)

    def send(self, *order: object) -> None:
        waiting = [self._queue.popleft() for _ in range(len(self._queue))]
        self._link.broadcast([*waiting, order])

    def number(self, thing: SequenceCache | Mark) -> int:
        """Its number in orders. When it is collected here, the followers free their parts."""
        if thing not in self._numbers:
            number = self._numbers[thing] = next(self._counter)
            weakref.finalize(thing, self._queue.append, ("free", number))
        return self._numbers[thing]

    def refer(self, mark: Mark) -> tuple[int, int | None]:
        """How an order names a mark. One that holds no state needs only its position."""
        return mark.position, self._numbers[mark] if mark.states else None

    @contextmanager
    def muted(self) -> Iterator[None]:
        """Drops the orders of inner calls, when followers repeat the outer call as a whole."""
        before, self._muted = self._muted, True
        try:
            yield
        finally:
            self._muted = before


class MirroredCache(SequenceCache):
    def __init__(
        self, make_layers: Callable[[], Any], ops: Ops, extra: Callable[[], Any], orders: Orders
    ) -> None:
        self._orders = orders
        self._recipe = make_layers, ops, extra
        self.clear()

    def clear(self) -> None:
        super().__init__(*self._recipe)
        self._blank = partial(MirroredCache, *self._recipe, self._orders)
        self._note("new")

    def grow(self, tokens: int) -> None:
        super().grow(tokens)
        self._note("grow", tokens)

    def mark(self) -> Mark:
        mark = super().mark()
        self._note("mark", self._orders.number(mark))
        return mark

    def compact(self) -> None:
        super().compact()
        self._note("compact")

    def keep(self, mark: Mark) -> None:
        super().keep(mark)
        self._orders.add("keep", self._orders.refer(mark))

    def rewind(self, mark: Mark) -> None:
        super().rewind(mark)
        self._note("rewind", self._orders.refer(mark))

    def keep_rows(self, start: int, rows: Sequence[int]) -> None:
        with self._orders.muted():
            super().keep_rows(start, rows)
        self._note("keep_rows", start, list(rows))

    def fork(self, mark: Mark) -> SequenceCache:
        with self._orders.muted():
            fork = super().fork(mark)
        self._note("fork", self._orders.refer(mark), self._orders.number(fork))
        return fork

    def _note(self, name: str, *arguments: object) -> None:
        self._orders.add(name, self._orders.number(self), *arguments)


class MirroredRunner(RankRunner):
    """Until `lead`, every rank runs the same probes by itself, on plain caches."""

    def __init__(self, model: nn.Module, ops: Ops, link: Link) -> None:
        self._orders: Orders | None = None
        super().__init__(model, ops, link)

    def lead(self, orders: Orders, stateful: bool) -> None:
        """`stateful`: whether any rank has a layer that can resume only at a mark."""
        self._orders = orders
        # A window that stays empty makes the engine take marks, even if our layers need none.
        self._extra = lambda: [RotatingKVCache(1)] if stateful else []

    def new_cache(self) -> SequenceCache:
        if self._orders is None:
            return super().new_cache()
        make_layers = partial(make_prompt_cache, self.model)
        return MirroredCache(make_layers, self.ops, self._extra, self._orders)

    def _pass(self, spans: list[Span]) -> Step:
        orders = self._orders
        if orders is None:
            return self.run_pass(spans)
        orders.send("run", [_describe(span, orders) for span in spans])
        try:
            with orders.muted():
                step = self.run_pass(spans)
        except Exception:
            # These caches now depend on collectives that no rank will run, so they are reset.
            for span in spans:
                assert isinstance(span.cache, MirroredCache)
                span.cache.clear()
            raise
        if marks := [orders.number(mark) for own in step.marks for mark in own]:
            orders.add("name_marks", marks)
        return step


def _describe(span: Span, orders: Orders) -> tuple[object, ...]:
    tokens = span.tokens.tolist() if isinstance(span.tokens, mx.array) else list(span.tokens)
    parents = None if span.parents is None else list(span.parents)
    return orders.number(span.cache), tokens, span.logits, list(span.stops), parents
