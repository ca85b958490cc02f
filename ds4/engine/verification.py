"""Keeps as much of a draft as the target agrees with.

The target draws at every position just as it would without a draft, and the draft only decides
whether the logits for the next position are already there. So replies cannot change.
"""

from collections.abc import Callable, Iterator
from functools import partial

import mlx.core as mx

from ds4.engine.request import Token
from ds4.engine.sampler import Row, draw, reads_history
from ds4.engine.scheduler import Work
from ds4.engine.sequence import Sequence
from ds4.kernels.ops import Ops
from ds4.model.forward.span import Span, Step
from ds4.model.state.cache import Mark
from ds4.speculate.draft import Draft

_NO_DRAFT = Draft(())


def draft_span(work: Work, draft: Draft) -> Span:
    assert work.sequence.checkpoint is not None
    cache, rows = work.sequence.checkpoint.cache, len(draft) + 1
    stops = range(1, rows) if cache.stateful else ()
    return Span(cache, [work.sequence.tokens[-1], *draft.tokens], rows, stops, draft.parents)


def verifications(
    works: list[Work], step: Step, ops: Ops
) -> Iterator[tuple[Sequence, Callable[[], None]]]:
    """For each sequence, a call that hands it its tokens and rolls its cache back to them."""
    assert step.logits is not None
    drafts = [work.draft or _NO_DRAFT for work in works]
    ahead: list[Row] = []
    indexes: list[int] = []
    starts, start = [], 0
    for work, draft in zip(works, drafts, strict=True):
        starts.append(start)
        if not reads_history(work.sequence):
            known = len(work.sequence.tokens)
            ahead += [Row(work.sequence, known + depth) for depth in draft.depths()]
            indexes += range(start, start + len(draft) + 1)
        start += len(draft) + 1

    drawn = None
    if ahead:
        logits = step.logits if len(ahead) == start else step.logits[mx.array(indexes)]
        drawn = draw(logits, ahead, ops)
    mx.eval(drawn.arrays() if drawn else [], step.logits, step.state)
    tokens = dict(zip(indexes, drawn.read(), strict=True)) if drawn else {}

    def token_at(sequence: Sequence, start: int, node: int) -> Token:
        if start + node in tokens:
            return tokens[start + node]
        # Penalties and grammars depend on the tokens just accepted.
        assert step.logits is not None
        allowed = sequence.listener.allowed() if sequence.request.constrained else None
        row = Row(sequence, len(sequence.tokens), allowed)
        return draw(step.logits[start + node][None], [row], ops).read()[0]

    for work, draft, start, marks in zip(works, drafts, starts, step.marks, strict=True):
        next_token = partial(token_at, work.sequence, start)
        yield work.sequence, partial(_walk, work.sequence, draft, next_token, marks)


def _walk(
    sequence: Sequence, draft: Draft, token_at: Callable[[int], Token], marks: list[Mark]
) -> None:
    assert sequence.checkpoint is not None
    cache, known = sequence.checkpoint.cache, len(sequence.tokens)
    path = [0]
    try:
        while sequence.reason is None and len(sequence.tokens) == known + len(path) - 1:
            token = token_at(path[-1])
            sequence.accept(token)
            child = draft.child(path[-1], token.id)
            if child is None:
                break
            path.append(child)
    finally:
        sequence.drafts = sequence.drafts.after(len(draft), len(path) - 1, draft.pooled)
        if not cache.stateful:
            cache.keep_rows(known - 1, path)
        elif len(path) <= len(draft):
            cache.rewind(marks[len(path) - 1])
