"""One reply: the engine's tokens in, the event stream out."""

import math
from collections.abc import Callable, Iterable, Sequence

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


class Choice:
    """The engine's listener for one of a request's choices."""

    def __init__(
        self,
        index: int,
        prompt: Sequence[int],
        context: int,
        scores_prompt: bool,
        parser: ReplyParser,
        token_bytes: Callable[[int], bytes],
        emit: Callable[[Event], None],
    ) -> None:
        self.index = index
        self.parser = parser
        self.resume: Resume | None = None
        self.cancelled = False
        self._prompt = prompt
        self._generated: list[int] = []
        self._free_tokens = context - len(prompt)
        self._scores_prompt = scores_prompt
        self._token_bytes = token_bytes
        self._emit = emit

    def start(self, resume: Resume) -> None:
        self.resume = resume
        self._emit(Started(self.index, len(self._prompt), resume.cached, resume.source))
        if self._scores_prompt:
            self.score_prompt([Token(self._prompt[0], math.nan)])

    def progress(self, computed: int) -> None:
        self._emit(Progress(self.index, computed))

    def score_prompt(self, tokens: Sequence[Token]) -> None:
        self._emit(PromptScored(self.index, tuple(map(self._scored, tokens))))

    def push(self, token: Token) -> bool:
        self._generated.append(token.id)
        if token.logprob is not None:
            self._emit(self._scored(token))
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
        if self._scores_prompt and outcome.stop_token is not None:
            self._emit(self._scored(outcome.stop_token))
        self._output(self.parser.finish(ended))
        message = self.parser.message()
        reason: FinishReason = "length"
        if ended:
            reason = "tool_calls" if message.tool_calls else "stop"
        self._emit(
            Finished(
                choice=self.index,
                reason=reason,
                stop_string=self.parser.stop_string,
                context_full=not ended and outcome.generated >= self._free_tokens,
                message=message,
                prompt=self._prompt,
                generated=self._generated,
                usage=Usage(
                    prompt_tokens=len(self._prompt),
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
        self._emit(Failed(self.index, error))

    def _scored(self, token: Token) -> Scored:
        assert token.logprob is not None
        top = tuple(self._candidate(*pair) for pair in token.top)
        return Scored(self.index, self._candidate(token.id, token.logprob), top)

    def _output(self, deltas: Iterable[Delta]) -> None:
        for delta in deltas:
            self._emit(Output(self.index, delta))

    def _candidate(self, token: int, logprob: float) -> Candidate:
        return Candidate(token, self._token_bytes(token), logprob)
