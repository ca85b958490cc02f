"""ngram-mod: one table of fixed size, from n-grams to the next token, shared by all requests."""

import itertools

import numpy as np

from ds4.settings import NgramMod
from ds4.speculate.draft import Draft
from ds4.speculate.drafter import Context, Propose

_SLOTS = 1 << 21
_MULTIPLIER = 0x9E3779B1
_EMPTY = 0


class NgramPool:
    name = "ngram-mod"
    sequence_bytes = 0

    def __init__(self, sizes: NgramMod) -> None:
        self.depth = sizes.n_max
        self._sizes = sizes
        self._next = np.zeros(_SLOTS, np.int32)
        self._writer = np.full(_SLOTS, _EMPTY, np.int32)
        self._writers = itertools.count(_EMPTY + 1)
        self._weights = np.array(
            [pow(_MULTIPLIER, power, _SLOTS) for power in range(sizes.n_match, 0, -1)], np.int64
        )
        self.weight_bytes = self._next.nbytes + self._writer.nbytes

    def passes(self, depth: int) -> int:
        return 0

    def begin(self) -> Propose:
        writer, learnt = next(self._writers), self._sizes.n_match

        def propose(context: Context, depth: int) -> Draft | None:
            nonlocal learnt
            size = self._sizes.n_match
            if len(context.tokens) > learnt:
                self._learn(np.array(context.tokens[learnt - size :]), writer)
                learnt = len(context.tokens)
            if len(context.tokens) < size:
                return None
            draft = self._follow(list(context.tokens[-size:]), writer)
            return draft.first(depth) if len(draft) >= max(self._sizes.n_min, 1) else None

        return propose

    def _learn(self, text: np.ndarray, writer: int) -> None:
        slots = np.correlate(text[:-1].astype(np.int64), self._weights) % _SLOTS
        self._next[slots] = text[self._sizes.n_match :]
        self._writer[slots] = writer

    def _follow(self, recent: list[int], writer: int) -> Draft:
        size, pooled = len(recent), False
        slot, oldest_weight = int(self._weights @ recent) % _SLOTS, int(self._weights[0])
        while len(recent) - size < self.depth and self._writer[slot] != _EMPTY:
            pooled |= bool(self._writer[slot] != writer)
            recent.append(int(self._next[slot]))
            slot = (slot - recent[-size - 1] * oldest_weight + recent[-1]) * _MULTIPLIER % _SLOTS
        return Draft(recent[size:], support=size, pooled=pooled)
