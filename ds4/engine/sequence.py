"""One reply's progress through the engine, and the results that a step gives it."""

import logging
import secrets
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import TYPE_CHECKING

from ds4.cache.messages import Resume
from ds4.engine.request import DraftCounts, Listener, Outcome, Reason, Request, Token
from ds4.engine.sampling.logit_shifts import LogitShifts
from ds4.errors import Ds4Error, EngineError
from ds4.tokens import ModelInput

if TYPE_CHECKING:
    from ds4.cache.checkpoint import Checkpoint
    from ds4.model.forward.images import PromptImages
    from ds4.speculate.speculator import Lane

log = logging.getLogger(__name__)


class SequenceStatus(Enum):
    WAITING = auto()
    """Not admitted yet, or preempted."""
    RUNNING = auto()
    FINISHED = auto()
    FAILED = auto()


@dataclass(frozen=True, slots=True)
class Admitted:
    sequence: "Sequence"
    resume: Resume


@dataclass(frozen=True, slots=True)
class Prefilled:
    sequence: "Sequence"
    scores: list[Token] | None = None
    """The next prompt tokens with their log-probabilities, if the request asked for them."""


@dataclass(frozen=True, slots=True)
class Sampled:
    sequence: "Sequence"
    token: Token


@dataclass(frozen=True, slots=True)
class Failure:
    sequence: "Sequence"
    error: Exception
    on_device: bool = False
    """Whether the device failed in mid-pass, so that the sequence's cache cannot be trusted."""


Result = Admitted | Prefilled | Sampled | Failure


class Sequence:
    """No method raises: an error in the listener fails this sequence, and only it."""

    def __init__(self, number: int, request: Request, listener: Listener) -> None:
        self.number = number
        self.request = request
        self.listener = listener
        self.status = SequenceStatus.WAITING
        self.cancel_requested = False
        """The one field that another thread may set."""
        self.input = ModelInput.copy_of(request.prompt)
        self.tokens = self.input.tokens
        """The prompt and the reply so far."""
        self.prompt_length = len(self.tokens)
        self.generated = 0
        self.scored = 0
        """How many prompt tokens after the first have had their log-probability reported."""
        seed = request.sampling.seed
        self.seed = secrets.randbits(64) if seed is None else seed
        self.logit_shifts = LogitShifts(request.sampling, self.prompt_length)

        self.checkpoint: Checkpoint | None = None
        """Its live cache, from admission until it is retired or preempted."""
        self.images: PromptImages | None = None
        """Set while it runs, if its prompt has any."""
        self.held_resume: Resume | None = None
        """Where it resumes, for as long as its start waits for its images to be decoded."""
        self.reserved_bytes = 0
        self.reserved_tokens = 0
        self.awaits_leader: Callable[[], bool] | None = None
        """True while another sequence is computing the start of this one's prompt."""
        self.in_flight = False
        """Whether a token has been sampled that the host has not read yet."""
        self.lanes: list[Lane] = []
        self.drafts = DraftCounts()

        self._submitted_at = time.perf_counter()
        self._admitted_at: float | None = None
        self._first_token_at: float | None = None

    @property
    def has_ended(self) -> bool:
        return self.status in (SequenceStatus.FINISHED, SequenceStatus.FAILED)

    @property
    def is_warm(self) -> bool:
        """Whether it only fills the cache, for a request that is yet to come."""
        return self.request.warm_tokens is not None

    @property
    def computed(self) -> int:
        return self.checkpoint.cache.length if self.checkpoint else 0

    @property
    def uncomputed(self) -> int:
        return len(self.tokens) + self.in_flight - self.computed

    @property
    def free_tokens(self) -> int:
        """How many more tokens may be sampled."""
        return self.request.max_tokens - self.generated - self.in_flight

    @property
    def is_reserved(self) -> bool:
        """Whether its next step fits in the memory set aside for it."""
        return len(self.tokens) + self.in_flight <= self.reserved_tokens

    @property
    def is_scoring(self) -> bool:
        """Whether it still needs the logits of prompt tokens other than the last."""
        return self.request.prompt_logprobs is not None and self.scored < self.prompt_length - 1

    @property
    def resume_limit(self) -> int:
        """The most tokens that may come from the cache, which holds no logits."""
        return self.scored if self.is_scoring else len(self.tokens) - 1

    @property
    def has_sampled(self) -> bool:
        return self._first_token_at is not None

    def computable(self, tokens: int) -> int:
        """How many tokens a pass takes when that many are asked for. Only images change it."""
        if not self.input.images:
            return tokens
        if self.images is None or self.held_resume:
            return 0
        return self.images.span_end(self.computed, self.computed + tokens) - self.computed

    def fit_into(self, context: int) -> None:
        """End the reply at that length, or with its next token if it is longer already."""
        most = max(context - self.prompt_length, self.generated + self.in_flight + 1)
        if most < self.request.max_tokens:
            self.request = replace(self.request, max_tokens=most)

    def awaits(self, position: int) -> bool:
        """Whether it wants a token there. False once it has ended, or tokens were forced."""
        return self.status is SequenceStatus.RUNNING and len(self.tokens) == position

    def update(self, result: Result) -> None:
        """Take a result, pass it on to the listener, and end if that ends the reply."""
        if self.has_ended:
            return
        try:
            match result:
                case Admitted():
                    self._start(result.resume)
                case Prefilled():
                    self._report_progress(result.scores)
                case Sampled():
                    self._first_token_at = self._first_token_at or time.perf_counter()
                    self._append(result.token)
                    self._append_forced()
                case Failure():
                    self.fail(result.error)
        except Exception as error:
            self.fail(error)

    def finish(self, reason: Reason, stop_token: Token | None = None) -> None:
        now = time.perf_counter()
        admitted, first = self._admitted_at or now, self._first_token_at or now
        outcome = Outcome(
            reason=reason,
            generated=self.generated,
            queue_seconds=admitted - self._submitted_at,
            prefill_seconds=first - admitted,
            decode_seconds=now - first,
            drafts=self.drafts,
            stop_token=stop_token,
        )
        self.status = SequenceStatus.FINISHED
        try:
            self.listener.finish(outcome)
        except Exception as error:
            self.fail(error)

    def fail(self, error: Exception) -> None:
        self.status = SequenceStatus.FAILED
        if not isinstance(error, Ds4Error):
            log.error("Request %d failed", self.number, exc_info=error)
            error = EngineError(f"generation failed: {type(error).__name__}")
        try:
            self.listener.fail(error)
        except Exception:
            log.exception("Request %d could not be told of its failure", self.number)

    def _start(self, resume: Resume) -> None:
        """A preempted sequence is admitted again, but the listener hears only of the first time."""
        self.status, self.held_resume = SequenceStatus.RUNNING, None
        if self._admitted_at is None:
            self._admitted_at = time.perf_counter()
            self.listener.start(resume)
            if self.request.max_tokens:
                self._append_forced()

    def _report_progress(self, scores: list[Token] | None) -> None:
        if scores:
            self.scored += len(scores)
            self.listener.score_prompt(scores)
        if not self.has_sampled:
            self.listener.progress(min(self.computed, self.prompt_length))
        if not self.request.max_tokens and not self.uncomputed:
            self.finish("length")

    def _append_forced(self) -> None:
        while not self.has_ended and (forced := self.listener.take_forced()):
            for token in forced:
                if not self.has_ended:
                    self._append(Token(token))

    def _append(self, token: Token) -> None:
        self.input.append(token.id)
        self.generated += 1
        if token.id in self.request.stop_ids:
            self.finish("stop", token)
        elif self.listener.push(token):
            self.finish("stop")
        elif self.generated == self.request.max_tokens:
            self.finish("length")
