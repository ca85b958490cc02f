"""One reply: the engine's tokens in, the event stream out."""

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
        prompt_tokens: int,
        context: int,
        parser: ReplyParser,
        token_bytes: Callable[[int], bytes],
        emit: Callable[[Event], None],
    ) -> None:
        self.index = index
        self.parser = parser
        self.resume: Resume | None = None
        self.cancelled = False
        self._prompt_tokens = prompt_tokens
        self._free_tokens = context - prompt_tokens
        self._token_bytes = token_bytes
        self._emit = emit

    def start(self, resume: Resume) -> None:
        self.resume = resume
        self._emit(Started(self.index, self._prompt_tokens, resume.cached, resume.source))

    def progress(self, computed: int) -> None:
        self._emit(Progress(self.index, computed))

    def score_prompt(self, tokens: Sequence[Token]) -> None:
        for token in tokens:
            self._score(token)

    def push(self, token: Token) -> bool:
        self._score(token)
        self._output(self.parser.push(token.id))
        return self.parser.done

    def take_forced(self) -> Sequence[int]:
        return self.parser.take_forced()

    def allowed(self) -> NDArray[np.int32] | None:
        return self.parser.allowed()

    def finish(self, outcome: Outcome) -> None:
        self.cancelled = outcome.reason == "cancelled"
        ended = outcome.reason == "stop"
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
                usage=Usage(
                    prompt_tokens=self._prompt_tokens,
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

    def _score(self, token: Token) -> None:
        if token.logprob is not None:
            top = tuple(self._candidate(*pair) for pair in token.top)
            self._emit(Scored(self.index, self._candidate(token.id, token.logprob), top))

    def _output(self, deltas: Iterable[Delta]) -> None:
        for delta in deltas:
            self._emit(Output(self.index, delta))

    def _candidate(self, token: int, logprob: float) -> Candidate:
        return Candidate(token, self._token_bytes(token), logprob)
