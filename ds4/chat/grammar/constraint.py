"""Holds one reply to its grammar, wherever the reply is not thinking."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from llguidance import LLMatcher
from numpy.typing import NDArray

from ds4.chat.output.scanner import Scanner
from ds4.errors import EngineError

Mask = NDArray[np.int32]


@dataclass(frozen=True, kw_only=True)
class Rules:
    """A request's compiled grammars. Each reply works on copies."""

    encode: Callable[[str], list[int]]
    reply: LLMatcher | None = None
    """Applies from the first token, and allows the answer or the marker that opens a thought."""
    answer: LLMatcher | None = None
    """Applies from the end of a thought."""
    calls: LLMatcher | None = None
    """Applies from where the model chose to begin a call."""
    elsewhere: Mask | None = None
    """The tokens allowed while no grammar applies."""


class Constraint:
    """Gives the allowed tokens at each step. A reader tells it which part has begun."""

    def __init__(self, rules: Rules | None, scanner: Scanner) -> None:
        self._rules = rules or Rules(encode=lambda _: [])
        self._scanner = scanner
        self._matcher: LLMatcher | None = None
        self.dropped_text = False

    @property
    def satisfied(self) -> bool:
        """The grammar allows nothing more."""
        return self._matcher is not None and self._matcher.is_stopped()

    def begin_reply(self) -> None:
        self._begin(self._rules.reply)

    def begin_thought(self) -> None:
        self._matcher = None

    def begin_answer(self) -> None:
        self._begin(self._rules.answer)

    def begin_call(self, read: str) -> None:
        """`read` is the start of the call so far, as the grammar spells it."""
        self._begin(self._rules.calls, read)

    def consume(self, token: int) -> None:
        if self._matcher is not None:
            self._matcher.consume_token(token)
            _check(self._matcher)

    def allowed(self) -> Mask | None:
        if self._matcher is None:
            return self._rules.elsewhere
        mask = np.frombuffer(self._matcher.compute_bitmask(), np.int32)
        _check(self._matcher)
        return mask

    def _begin(self, grammar: LLMatcher | None, read: str = "") -> None:
        if grammar is None or self._matcher is not None:
            return
        matcher = self._matcher = grammar.deep_copy()
        matcher.consume_tokens(self._rules.encode(read))
        # The token that ended a marker may have gone on with text that no mask has seen.
        rest = self._rules.encode(self._scanner.unread)
        if not rest or matcher.validate_tokens(rest) == len(rest):
            matcher.consume_tokens(rest)
        else:
            self._scanner.take(len(self._scanner.unread))
            self.dropped_text = True
        _check(matcher)


def _check(matcher: LLMatcher) -> None:
    if matcher.is_error():
        cause = matcher.get_error().partition("\n")[0]
        raise EngineError(f"the reply cannot be held to its schema: {cause}")
