"""Holds one reply to its grammar, wherever the reply is not thinking."""

from dataclasses import dataclass

from llguidance import LLMatcher

from ds4.chat.grammar.inputs import InputRule, OpenInput
from ds4.chat.grammar.masks import Mask, Vocabulary, checked
from ds4.chat.output.scanner import Scanner


@dataclass(frozen=True, kw_only=True)
class Rules:
    """A request's compiled grammars. Each reply works on copies."""

    vocabulary: Vocabulary | None = None
    """None if there is no grammar."""
    reply: LLMatcher | None = None
    """Applies from the first token, and allows the answer or the marker that opens a thought."""
    answer: LLMatcher | None = None
    """Applies from the end of a thought."""
    calls: LLMatcher | None = None
    """Applies from where the model chose to begin a call."""
    inputs: tuple[InputRule, ...] = ()
    """The grammars of custom tools."""
    elsewhere: Mask | None = None
    """The tokens allowed while no grammar applies."""


class Constraint:
    """Gives the allowed tokens at each step. A reader tells it which part has begun."""

    def __init__(self, rules: Rules | None, scanner: Scanner) -> None:
        self._rules = rules or Rules()
        self._scanner = scanner
        self._matcher: LLMatcher | None = None
        self._input: OpenInput | None = None
        self.dropped_text = False

    @property
    def satisfied(self) -> bool:
        """The grammar allows nothing more."""
        return self._matcher is not None and self._matcher.is_stopped()

    def begin_reply(self) -> None:
        self._begin(self._rules.reply)

    def begin_thought(self) -> None:
        self._matcher = self._input = None

    def begin_answer(self) -> None:
        self._begin(self._rules.answer)

    def begin_call(self, read: str) -> None:
        """`read` is the start of the call so far, as the grammar spells it."""
        self._begin(self._rules.calls, read)

    def accepts_calls(self, text: str) -> bool:
        """Whether calls that were written with no grammar fit it all the same."""
        if self._rules.calls is None:
            return True
        tokens = self._vocabulary.encode(text)
        return self._rules.calls.deep_copy().validate_tokens(tokens) == len(tokens)

    def consume(self, token: int) -> None:
        if self._input is not None:
            if (call := self._input.consume(token)) is not None:
                self._matcher, self._input = call, None
        elif self._matcher is not None:
            self._matcher.consume_token(token)
            self._open_input(checked(self._matcher))

    def allowed(self) -> Mask | None:
        if self._input is not None:
            return self._input.allowed()
        if self._matcher is None:
            return self._rules.elsewhere
        return self._vocabulary.allowed_by(self._matcher)

    def inevitable(self) -> list[int]:
        if self._matcher is None or self._input is not None:
            return []
        # Asking advances the matcher, so a copy is asked. Byte 255 starts a control token.
        forced = self._matcher.deep_copy().compute_ff_bytes().partition(b"\xff")[0]
        # The model may join the last token to the free text that follows it.
        return self._vocabulary.encode(forced.decode(errors="ignore"))[:-1] if forced else []

    @property
    def _vocabulary(self) -> Vocabulary:
        assert self._rules.vocabulary is not None
        return self._rules.vocabulary

    def _open_input(self, call: LLMatcher) -> None:
        for rule in self._rules.inputs:
            if call.validate_tokens([rule.slot]):
                call.consume_token(rule.slot)
                self._input = OpenInput(rule, call, self._vocabulary)
                return

    def _begin(self, grammar: LLMatcher | None, read: str = "") -> None:
        if grammar is None or self._matcher is not None:
            return
        matcher = self._matcher = grammar.deep_copy()
        matcher.consume_tokens(self._vocabulary.encode(read))
        # The token that ended a marker may have gone on with text that no mask has seen.
        rest = self._vocabulary.encode(self._scanner.unread)
        if not rest or matcher.validate_tokens(rest) == len(rest):
            matcher.consume_tokens(rest)
        else:
            self._scanner.take(len(self._scanner.unread))
            self.dropped_text = True
        checked(matcher)
