"""The default drafter: finds the text that a reply is copying, and drafts how that goes on."""

from itertools import takewhile

import numpy as np

from ds4.speculate.draft import Draft
from ds4.speculate.drafter import Context, Propose
from ds4.speculate.lookup.index import KEY_TOKENS, Index, Positions, Text
from ds4.speculate.lookup.sources import BREAK, OPENING, Sources
from ds4.tokens import as_tokens

_LONGEST_MATCH = 32
_BACK = np.arange(1, _LONGEST_MATCH + 2)
_SHORTEST_MATCH = 2
_COPYING_MATCH = 8
"""After a match this long the reply is copying, and its place in the source is remembered."""
_LONGEST_CUT = 256
"""How far past that place the copy is looked for, once the reply has departed from it."""
_SMALL_CHANGE = 5
"""Up to this many tokens replaced is an edit within a line, and the copy is likely to go on."""
_MOST_RENAMES = 4
_MOST_UNINDEXED = 4096
_MOST_RECENT_MATCHES = 32

# What other evidence is worth, as a number of matching tokens.
_AFTER_SMALL_CHANGE = 6
_AFTER_LARGE_CHANGE = 2
_FROM_OPENING = 16


class Copier:
    name = "ngram"
    depth = 32
    weight_bytes = 0
    sequence_bytes = 0

    def passes(self, depth: int) -> int:
        return 0

    def begin(self) -> Propose:
        search: _Search | None = None

        def propose(context: Context, depth: int) -> Draft | None:
            nonlocal search
            search = search or _Search(context.sources or Sources(context.tokens))
            draft, forced = search.draft(context, depth), context.forced()[:depth]
            if forced and not (draft and draft.tokens[: len(forced)] == forced):
                return Draft(forced, support=_LONGEST_MATCH)
            return draft

        return propose


class _Search:
    """One reply's state. A search compares a bounded number of places, however long the text."""

    def __init__(self, sources: Sources) -> None:
        self._sources = sources
        self._known = sources.prompt_length
        # The reply follows a copy of the prompt's end, so that a match can span the two.
        prompt_end = sources.text[: KEY_TOKENS + self._known][-_LONGEST_MATCH:]
        self._text = sources.text + prompt_end
        self._reply_start = self._indexed = len(sources.text)
        self._indexes = [sources.index]
        self._place = sources.prediction.start if sources.prediction else None
        """Where the source goes on after the last token that was copied."""
        self._departed = 0
        """How many tokens the reply has had since that one."""
        self._renames: dict[int, int] = {}
        """The tokens that the reply has lately written in place of the source's, oldest first."""

    def draft(self, context: Context, depth: int) -> Draft | None:
        self._read(context)
        text = np.frombuffer(self._text, np.intc)
        starts = self._candidates(text)
        starts = starts[text[starts] >= 0]
        if not starts.size:
            return None
        before = text.take(starts[:, None] - _BACK, mode="clip")
        written = text.take(len(text) - _BACK, mode="clip")
        same = before == written
        for old, new in self._renames.items():
            same |= (before == old) & (written == new)
        same[:, -1] = False
        matched = same.argmin(axis=1)
        support = self._support(starts, matched)
        from_opening = (before[np.arange(len(starts)), matched] == OPENING) & (matched > 0)
        support[from_opening] = matched[from_opening] + _FROM_OPENING
        best = np.lexsort((starts, support))[-1]
        if support[best] < _SHORTEST_MATCH:
            return None
        start = int(starts[best])
        if matched[best] >= _COPYING_MATCH or from_opening[best]:
            self._place, self._departed = start, 0
        # A source that runs into the end of the text is a cycle, and the guess is that it goes on.
        ahead = (self._text[start : start + depth] * depth)[:depth]
        copied = takewhile(lambda token: token > BREAK, ahead)
        tokens = [self._renames.get(token, token) for token in copied]
        predicted = start in self._sources.prediction
        return Draft(tokens, support=int(support[best]), predicted=predicted)

    def _read(self, context: Context) -> None:
        """Takes the reply's new tokens, and follows the source for as long as they copy it."""
        new, self._known = context.tokens[self._known :], len(context.tokens)
        self._text += as_tokens(new)
        for position in range(len(self._text) - len(new), len(self._text)):
            self._follow(position)
        if len(self._text) - self._indexed > _MOST_UNINDEXED:
            self._indexes[1:] = [Index(np.frombuffer(self._text, np.intc), self._reply_start)]
            self._indexed = len(self._text)

    def _follow(self, position: int) -> None:
        """Moves the place on if the reply's token at `position` copies it, as it is or renamed."""
        text, place, token = self._text, self._place, self._text[position]
        if place is None:
            return
        if not self._departed and token in (text[place], self._renames.get(text[place])):
            self._renames.pop(token, None)
            self._place = place + 1
            return
        if self._departed == 1 and text[place] > BREAK and text[place + 1] == token:
            self._renames[text[place]] = text[position - 1]
            self._renames = dict([*self._renames.items()][-_MOST_RENAMES:])
        self._departed += 1

    def _candidates(self, text: Text) -> Positions:
        """Positions that may follow the same tokens as the reply's next one does."""
        recent = self._text[-KEY_TOKENS:].tolist()
        found = [index.near(recent) for index in self._indexes]
        tail = text[self._indexed - 2 : -1]
        pairs = ((tail[1:] == recent[-1]) & (tail[:-1] == recent[-2])).nonzero()[0]
        found += [pairs[-_MOST_RECENT_MATCHES:] + self._indexed, self._sources.openings]
        if (place := self._place) is not None:
            ahead = text[place - 1 : min(place + _LONGEST_CUT, len(text) - 1)]
            found.append((ahead == recent[-1]).nonzero()[0] + place)
            if self._departed <= 1 and place + self._departed < len(text):
                found.append(np.array([place + self._departed]))
        return np.concatenate(found)

    def _support(self, starts: Positions, matched: Positions) -> Positions:
        """Each candidate's match, with more for one that takes up the copy where it was left."""
        if self._place is None:
            return matched.copy()
        ahead = starts - self._place
        is_ahead = (ahead >= 0) & (ahead <= _LONGEST_CUT)
        is_small = np.maximum(ahead, self._departed) - matched <= _SMALL_CHANGE
        # With no match yet, the only guess is that one token has replaced another.
        is_small &= (matched > 0) | ((ahead == 1) & (self._departed == 1))
        after_large = _AFTER_LARGE_CHANGE * (matched >= _SHORTEST_MATCH)
        support: Positions = matched + is_ahead * np.where(
            is_small, _AFTER_SMALL_CHANGE, after_large
        )
        return support
