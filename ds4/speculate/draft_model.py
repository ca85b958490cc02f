"""Drafts with a smaller model that has the same vocabulary."""

import mlx.core as mx

from ds4.model.forward.runner import Runner
from ds4.model.forward.span import Span
from ds4.model.state.cache import Mark, SequenceCache
from ds4.speculate.draft import Draft
from ds4.speculate.drafter import Context, Propose
from ds4.speculate.tree import best_prefixes, candidates

_MOST_CONTEXT = 1024
"""It reads only the end of a long history. Reading it all would cost more than drafts save."""


class DraftModel:
    name = "draft-model"
    depth = 8

    def __init__(
        self, runner: Runner, weight_bytes: int, context: int | None, vocabulary: int
    ) -> None:
        self.runner = runner
        self.weight_bytes = weight_bytes
        self.context = min(context or _MOST_CONTEXT, _MOST_CONTEXT)
        # Models of one family may pad their output heads to different sizes.
        self.vocabulary = min(vocabulary, runner.vocabulary)
        footprint = runner.footprint
        self.sequence_bytes = footprint.cache_bytes(self.context) + footprint.mark_bytes(
            self.context
        )

    def passes(self, depth: int) -> int:
        return depth

    def begin(self) -> Propose:
        return _Drafting(self).propose


class _Drafting:
    def __init__(self, model: DraftModel) -> None:
        self._model = model
        self._cache: SequenceCache | None = None
        self._start = 0
        self._known: Mark | None = None
        """The cache before it took in the last draft."""

    def propose(self, context: Context, depth: int) -> Draft | None:
        model, tokens = self._model, context.tokens
        if self._cache is None or len(tokens) + depth - self._start > model.context:
            self._cache = model.runner.new_cache()
            self._start = max(0, len(tokens) - model.context // 2)
        elif self._known is not None:
            self._cache.rewind(self._known)
        cache = self._cache
        fresh = tokens[self._start + cache.length :]
        unread = [min(token, model.vocabulary - 1) for token in fresh if token >= 0]
        self._start += len(fresh) - len(unread)  # It reads the text around images only.
        if not unread:
            return None

        span = Span(cache, unread, 1, [len(unread)])
        rows, chain = [], []
        for position in range(len(tokens), len(tokens) + depth):
            step = model.runner.forward([span])
            assert step.logits is not None
            if span.stops:
                self._known = step.marks[0][0]
            rows.append(step.logits[:, : model.vocabulary])
            if context.tree_budget:
                chain.append(mx.argmax(rows[-1], axis=-1))
            else:
                chain.append(model.runner.ops.sample(rows[-1], [context.draw(position)]))
            mx.async_eval(chain[-1])
            span = Span(cache, chain[-1])
        if context.tree_budget:
            positions = candidates(mx.concatenate(rows), context.tree_budget)
            return best_prefixes(positions, context.tree_budget, independent=False)
        mx.eval(chain)
        return Draft([int(token) for token in chain])
