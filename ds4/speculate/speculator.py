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

    def offer(self, candidate: "Candidate") -> Offer:
        """A lookup drafts now, since that is free. A model only says what it would cost."""
        context, depth = candidate.context, min(candidate.limit, self.drafter.depth)
        if len(context.tokens) > self._position:
            if self.draft is not None:
                self._acceptance.score(self.draft, context.tokens[self._position :])
            elif not self.looks_up:
                self._acceptance.fade()
            self._position, self.draft = len(context.tokens), None
            if self.looks_up:
                self.run(context, min(depth + candidate.in_flight, self.drafter.depth))
        if self.looks_up or (self.draft is not None and not candidate.in_flight):
            return self.drafted(candidate)
        gains = self._acceptance.chain_gains(depth)
        # The fastest of a few passes, because the first also reads the prompt and compiles kernels.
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
        if self.draft and min(self.draft.tokens) < 0:
            # A lookup has copied its way into an image, whose rows no model can write.
            text = next(at for at, token in enumerate(self.draft.tokens) if token < 0)
            self.draft = self.draft.first(text) if text else None
        if self.draft is not None and not self.looks_up:
            self._pass_seconds.append((time.perf_counter() - started) / self.drafter.passes(depth))

    def drafted(self, candidate: "Candidate") -> Offer:
        gains = self._acceptance.gains(self.draft) if self.draft else []
        return Offer(gains[candidate.in_flight :][: candidate.limit])


@dataclass(frozen=True, slots=True)
class Candidate:
    lanes: list[Lane]
    context: Context
    limit: int
    """The most draft tokens that the sequence has room for."""
    in_flight: int = 0
    """1 if the token after the context has been sampled, but not read yet.

    A lookup does not wait for it: its first token guesses that one, and the rest are verified.
    """


class Speculator:
    def __init__(self, drafters: Sequence[Drafter], gate: CostGate) -> None:
        self._gate = gate
        self._drafters = [(drafter, deque[float](maxlen=5)) for drafter in drafters]

    def lanes(self) -> list[Lane]:
        """One lane for each drafter, for a new sequence."""
        return [Lane(drafter, pass_seconds) for drafter, pass_seconds in self._drafters]

    def draft(self, candidates: Sequence[Candidate], load: Load) -> list[Draft | None] | None:
        """For each candidate, the draft that is worth verifying, if there is one.

        Returns None if a model should draft, but cannot until the tokens in flight are read.
        """
        chosen = [_choose(candidate) for candidate in candidates]
        sizes = self._gate.size([offer for _, offer in chosen], load)
        by_models = [
            (candidate, lane, size)
            for candidate, (lane, offer), size in zip(candidates, chosen, sizes, strict=True)
            if lane and offer.seconds and size
        ]
        if by_models:
            if any(candidate.in_flight for candidate in candidates):
                return None
            for candidate, lane, size in by_models:
                lane.run(candidate.context, size)
            # With the drafting paid for and the real drafts in hand, only verifying costs.
            offers = [
                lane.drafted(candidate) if lane else offer
                for candidate, (lane, offer) in zip(candidates, chosen, strict=True)
            ]
            sizes = self._gate.size(offers, load)
        return [
            lane.draft.after(candidate.in_flight).first(size)
            if lane and lane.draft and size
            else None
            for candidate, (lane, _), size in zip(candidates, chosen, sizes, strict=True)
        ]


def _choose(candidate: Candidate) -> tuple[Lane | None, Offer]:
    if candidate.limit < 1:
        return None, Offer(())
    # Every lane is asked, so that each keeps learning whether it would have been right.
    offers = [
        (lane, offer)
        for lane in candidate.lanes
        if not lane.broken and (offer := lane.offer(candidate)).gains
    ]
    if not offers:
        return None, Offer(())
    return max(offers, key=lambda pair: min(pair[1].gains[0], _GOOD_START))
