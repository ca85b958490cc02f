"""One request's progress through the engine."""

import secrets
import time
from typing import TYPE_CHECKING, Literal

from ds4.engine.logit_shifts import LogitShifts
from ds4.engine.request import DraftCounts, Listener, Outcome, Request, Resume, Token
from ds4.tokens import as_tokens

if TYPE_CHECKING:
    from ds4.cache.checkpoint import Checkpoint
    from ds4.speculate.speculator import Lane

Reason = Literal["stop", "length", "cancelled"]


class Sequence:
    def __init__(self, number: int, request: Request, listener: Listener) -> None:
        self.number = number
        self.request = request
        self.listener = listener
        self.tokens = as_tokens(request.prompt)
        self.prompt_length = len(self.tokens)
        self.generated = 0
        seed = request.sampling.seed
        self.seed = secrets.randbits(64) if seed is None else seed
        self.logit_shifts = LogitShifts(request.sampling, self.prompt_length)
        self.cancelled = False
        """The one field that another thread may set."""
        self.reason: Reason | None = None

        self.checkpoint: Checkpoint | None = None
        """Set while the sequence runs. It shares `tokens`."""
        self.wanted_marks: set[int] = set()
        self.favoured_marks = {*request.marks, self.prompt_length - 1}
        self.most_marks = 0
        self.reserved_bytes = 0
        self.reserved_tokens = 0
        self.leader: tuple[Sequence, int] | None = None
        """A running sequence that is computing that many tokens of this one's prompt."""
        self.in_flight = False
        """A token has been sampled that the host has not read yet."""
        self.lanes: list[Lane] = []
        self.drafts = DraftCounts()

        self._submitted_at = time.perf_counter()
        self._admitted_at: float | None = None
        self._first_token_at: float | None = None

    @property
    def computed(self) -> int:
        return self.checkpoint.cache.length if self.checkpoint else 0

    @property
    def uncomputed(self) -> int:
        return len(self.tokens) + self.in_flight - self.computed

    @property
    def room(self) -> int:
        """How many more tokens may be sampled."""
        return self.request.max_tokens - self.generated - self.in_flight

    @property
    def is_reserved(self) -> bool:
        """Whether its next step fits in the memory set aside for it."""
        return len(self.tokens) + self.in_flight <= self.reserved_tokens

    def start(self, resume: Resume) -> None:
        """Called at each admission. The listener hears only of the first."""
        if self._admitted_at is None:
            self._admitted_at = time.perf_counter()
            self.listener.start(resume)
            self._accept_forced()

    def report_progress(self) -> None:
        if self._first_token_at is None:
            self.listener.progress(min(self.computed, self.prompt_length))

    def accept_plain(self, token: Token) -> None:
        """Take the one token of a step without a draft."""
        if self._first_token_at is not None:
            self.drafts = self.drafts.after()
        self.accept(token)

    def accept(self, token: Token) -> None:
        """Add a sampled token, and any that the listener forces after it."""
        self._first_token_at = self._first_token_at or time.perf_counter()
        self._append(token)
        self._accept_forced()

    def _accept_forced(self) -> None:
        while self.reason is None and (forced := self.listener.take_forced()):
            for token in forced:
                if self.reason is None:
                    self._append(Token(token))

    def outcome(self) -> Outcome:
        now = time.perf_counter()
        admitted = self._admitted_at or now
        first = self._first_token_at or now
        return Outcome(
            reason=self.reason or "cancelled",
            generated=self.generated,
            queue_seconds=admitted - self._submitted_at,
            prefill_seconds=first - admitted,
            decode_seconds=now - first,
            drafts=self.drafts,
        )

    def _append(self, token: Token) -> None:
        self.tokens.append(token.id)
        self.generated += 1
        if token.id in self.request.stop_ids or self.listener.push(token):
            self.reason = "stop"
        elif self.generated == self.request.max_tokens:
            self.reason = "length"
