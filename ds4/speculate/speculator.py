"""Picks a drafter and a draft size for each sequence of a decode step."""

import logging
import time
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

from ds4.speculate.acceptance import Acceptance
from ds4.speculate.draft import Draft
from ds4.speculate.drafter import Context, Drafter
from ds4.speculate.gate import CostGate, Load, Offer

log = logging.getLogger(__name__)

_GOOD_START = 0.5
"""A drafter whose first token is this likely is taken without asking those after it."""


class Lane:
    """One drafter following one sequence."""

    def __init__(self, drafter: Drafter, pass_seconds: deque[float]) -> None:
        self.drafter = drafter
        self.looks_up = drafter.passes(1) == 0
        self.broken = False
        self._propose = drafter.begin()
        self._pass_seconds = pass_seconds
        self._acceptance = Acceptance(self.looks_up)
        self._position = 0
        self.draft: Draft | None = None

    def offer(self, context: Context, limit: int) -> Offer:
        """A lookup drafts now, since that is free. A model only says what it would cost."""
        depth = min(limit, self.drafter.depth)
        if len(context.tokens) > self._position:
            if self.draft is not None:
                self._acceptance.score(self.draft, context.tokens[self._position :])
            elif not self.looks_up:
                self._acceptance.fade()
            self._position, self.draft = len(context.tokens), None
            if self.looks_up:
                self.run(context, depth)
        if self.looks_up or self.draft is not None:
            return self.drafted(limit)
        gains = self._acceptance.chain_gains(depth)
        # The least of a few, because a first pass also reads the prompt and compiles kernels.
        each = min(self._pass_seconds) if len(self._pass_seconds) >= 3 else 0.0
        passes = [0, *(self.drafter.passes(size) for size in range(1, len(gains) + 1))]
        return Offer(gains, [each * (passes[at + 1] - passes[at]) for at in range(len(gains))])

    def run(self, context: Context, depth: int) -> None:
        started = time.perf_counter()
        try:
            self.draft = self._propose(context, depth)
        except Exception:
            log.exception("%s failed, and is left out for this request", self.drafter.name)
            self.broken = True
            return
        if self.draft is not None and not self.looks_up:
            self._pass_seconds.append((time.perf_counter() - started) / self.drafter.passes(depth))

    def drafted(self, limit: int) -> Offer:
        return Offer(self._acceptance.gains(self.draft)[:limit] if self.draft else ())


@dataclass(frozen=True, slots=True)
class Candidate:
    lanes: list[Lane]
    context: Context
    limit: int
    """The most draft tokens that the sequence has room for."""


class Speculator:
    def __init__(self, drafters: Sequence[Drafter], gate: CostGate) -> None:
        self.gate = gate
        self._drafters = [(drafter, deque[float](maxlen=5)) for drafter in drafters]

    def lanes(self) -> list[Lane]:
        """For a new sequence."""
        return [Lane(drafter, pass_seconds) for drafter, pass_seconds in self._drafters]

    def is_worthwhile(self, candidates: Sequence[Candidate], load: Load) -> bool:
        """Runs no model, so it may be asked while the latest tokens are still in flight."""
        return any(self.gate.size([_choose(each)[1] for each in candidates], load))

    def draft(self, candidates: Sequence[Candidate], load: Load) -> list[Draft | None]:
        chosen = [_choose(candidate) for candidate in candidates]
        sizes = self.gate.size([offer for _, offer in chosen], load)
        if any(offer.seconds and size for (_, offer), size in zip(chosen, sizes, strict=True)):
            for candidate, (lane, offer), size in zip(candidates, chosen, sizes, strict=True):
                if lane and offer.seconds and size:
                    lane.run(candidate.context, size)
            # With the drafting paid for and the real drafts in hand, only verifying costs.
            offers = [
                lane.drafted(candidate.limit) if lane else offer
                for candidate, (lane, offer) in zip(candidates, chosen, strict=True)
            ]
            sizes = self.gate.size(offers, load)
        return [
            lane.draft.first(size) if lane and lane.draft and size else None
            for (lane, _), size in zip(chosen, sizes, strict=True)
        ]


def _choose(candidate: Candidate) -> tuple[Lane | None, Offer]:
    if candidate.limit < 1:
        return None, Offer(())
    # Every lane is asked, so that each keeps learning whether it would have been right.
    offers = [
        (lane, offer)
        for lane in candidate.lanes
        if not lane.broken and (offer := lane.offer(candidate.context, candidate.limit)).gains
    ]
    if not offers:
        return None, Offer(())
    return max(offers, key=lambda pair: min(pair[1].gains[0], _GOOD_START))
