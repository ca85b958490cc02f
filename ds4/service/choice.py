"""One reply: the engine's tokens in, the event stream out."""

import math
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from ds4.cache.messages import Resume
from ds4.chat.output.deltas import Delta
from ds4.chat.output.parser import ReplyParser
from ds4.engine.request import Outcome, Token
from ds4.errors import Ds4Error
from ds4.service.events import (
    Candidate,
    Event,
    Failed,
    Finished,
    FinishReason,
    Output,
    Progress,
    PromptScored,
    Scored,
    Started,
    Timings,
    Usage,
)


@dataclass(eq=False, kw_only=True)
class Choice:
    """The engine's listener for one of a request's choices."""

    index: int
    prompt: Sequence[int]
    free_tokens: int
    """What the prompt leaves of the context."""
    scores_prompt: bool
    parser: ReplyParser
    token_bytes: Callable[[int], bytes]
    emit: Callable[[Event], None]
    resume: Resume | None = None
    cancelled: bool = False
    generated: list[int] = field(default_factory=list)
    first_token_at: float = 0.0

    def start(self, resume: Resume) -> None:
        self.resume = resume
        self.emit(Started(self.index, len(self.prompt), resume.cached, resume.source))
        if self.scores_prompt:
            self.score_prompt([Token(self.prompt[0], math.nan)])

    def progress(self, computed: int) -> None:
        self.emit(Progress(self.index, computed))

    def score_prompt(self, tokens: Sequence[Token]) -> None:
        self.emit(PromptScored(self.index, tuple(map(self._scored, tokens))))

    def push(self, token: Token) -> bool:
        self.first_token_at = self.first_token_at or time.monotonic()
        self.generated.append(token.id)
        if token.logprob is not None:
            self.emit(self._scored(token))
        self._output(self.parser.push(token.id))
        return self.parser.done

    def take_forced(self) -> Sequence[int]:
        return self.parser.take_forced()

    def allowed(self) -> NDArray[np.int32] | None:
        return self.parser.allowed()

    def inevitable(self) -> list[int]:
        return self.parser.inevitable()

    def finish(self, outcome: Outcome) -> None:
        self.cancelled = outcome.reason == "cancelled"
        ended = outcome.reason == "stop"
        if self.scores_prompt and outcome.stop_token is not None:
            self.emit(self._scored(outcome.stop_token))
        self._output(self.parser.finish(ended))
        message = self.parser.message()
        reason: FinishReason = "length"
        if ended:
            reason = "tool_calls" if message.tool_calls else "stop"
        self.emit(
            Finished(
                choice=self.index,
                reason=reason,
                stop_string=self.parser.stop_string,
                context_full=not ended and outcome.generated >= self.free_tokens,
                message=message,
                prompt=self.prompt,
                generated=self.generated,
                usage=Usage(
                    prompt_tokens=len(self.prompt),
                    cached_tokens=self.resume.cached if self.resume else 0,
                    completion_tokens=outcome.generated,
                    reasoning_tokens=self.parser.reasoning_tokens,
                ),
                timings=Timings(
                    queue_seconds=outcome.queue_seconds,
                    prefill_seconds=outcome.prefill_seconds,
                    decode_seconds=outcome.decode_seconds,
                ),
                drafts=outcome.drafts,
            )
        )

    def fail(self, error: Ds4Error) -> None:
        self.emit(Failed(self.index, error))

    def _scored(self, token: Token) -> Scored:
        assert token.logprob is not None
        pairs = ((token.id, token.logprob), *token.top)
        own, *top = (Candidate(id, self.token_bytes(id), logprob) for id, logprob in pairs)
        return Scored(self.index, own, tuple(top))
        return Scored(self.index, self._candidate(token.id, token.logprob), top)

    def _output(self, deltas: Iterable[Delta]) -> None:
        for delta in deltas:
            seconds = time.monotonic() - self.first_token_at if self.generated else 0.0
            self.emit(Output(self.index, delta, len(self.generated), seconds))
