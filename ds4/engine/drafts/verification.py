"""Keeps as much of a draft as the model agrees with.

The model draws at every position just as it would without a draft. The draft only decides whether
the logits for the next position are already there, so replies cannot change.
"""

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from itertools import accumulate

import mlx.core as mx

from ds4.engine.batch import Work
from ds4.engine.request import Token
from ds4.engine.sampling.sampler import Row, draw
from ds4.engine.sequence import Failure, Result, Sampled, Sequence
from ds4.kernels.ops import Ops
from ds4.model.forward.span import Step
from ds4.model.state.cache import Mark
from ds4.speculate.draft import NO_DRAFT, Draft


def next_row(sequence: Sequence, position: int) -> Row:
    """The sampler's row for a sequence's next token, with the mask of its grammar."""
    is_masked = sequence.request.constrained and sequence.awaits(position)
    return Row(sequence, position, sequence.listener.allowed() if is_masked else None)


def verify(batch: list[Work], step: Step, ops: Ops) -> Iterator[Result]:
    """Yield each sequence's accepted tokens and one more, and roll its cache back to them."""
    logits = step.logits
    assert logits is not None
    drafts = [work.draft or NO_DRAFT for work in batch]
    starts = list(accumulate((len(draft) + 1 for draft in drafts[:-1]), initial=0))
    # All rows are drawn at once, except under a grammar, whose mask needs the token before.
    rows = {
        start + node: Row(work.sequence, work.end + len(path), drafted=path)
        for work, draft, start in zip(batch, drafts, starts, strict=True)
        if not work.sequence.request.constrained
        for node, path in enumerate(draft.paths())
    }
    drawn = None
    # If one sequence's settings raise, each draws for itself below, and only that one fails.
    with suppress(Exception):
        if rows:
            chosen = logits if len(rows) == len(logits) else logits[mx.array([*rows])]
            drawn = draw(chosen, [*rows.values()], ops)
    mx.eval(drawn.arrays() if drawn else [], logits)
    tokens = dict(zip(rows, drawn.read(), strict=True)) if drawn else {}

    def token_at(sequence: Sequence, start: int, node: int) -> Token:
        if start + node in tokens:
            return tokens[start + node]
        row = next_row(sequence, len(sequence.tokens))
        return draw(logits[start + node][None], [row], ops).read()[0]

    for work, draft, start, marks in zip(batch, drafts, starts, step.marks, strict=True):
        yield from _accept(work, draft, partial(token_at, work.sequence, start), marks)


def _accept(
    work: Work, draft: Draft, token_at: Callable[[int], Token], marks: list[Mark]
) -> Iterator[Result]:
    """Follow the draft's nodes for as long as the model draws their tokens."""
    sequence, before = work.sequence, work.sequence.drafts
    assert sequence.checkpoint is not None
    cache, path = sequence.checkpoint.cache, [0]
    while sequence.awaits(work.start + len(path)):
        try:
            token = token_at(path[-1])
        except Exception as error:
            yield Failure(sequence, error)
            break
        child = draft.child(path[-1], token.id)
        if child is not None:
            path.append(child)
        sequence.drafts = before.after(draft, len(path) - 1)
        yield Sampled(sequence, token)
        if child is None:
            break
    if not cache.stateful:
        cache.keep_rows(work.start, path)
    elif len(path) <= len(draft):
        cache.rewind(marks[len(path) - 1])
