"""Follows one reply token by token, on the engine thread."""

import codecs
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from ds4.chat.conversation import Message
from ds4.chat.grammar.constraint import Constraint
from ds4.chat.output.builder import MessageBuilder
from ds4.chat.output.deltas import Delta
from ds4.chat.output.harmony import HarmonyReader
from ds4.chat.output.loops import LoopDetector
from ds4.chat.output.reader import Reader
from ds4.chat.output.scanner import Scanner
from ds4.chat.output.thinking import HARMONY
from ds4.chat.prompt.plan import ReplyPlan
from ds4.chat.prompt.replay import CallMemory, SampledTurn
from ds4.chat.tokenizer import Tokenizer


class ReplyParser:
    """Takes a reply's tokens with `push`, and returns its reasoning, text and calls as deltas."""

    def __init__(
        self, tokenizer: Tokenizer, plan: ReplyPlan, stop: Sequence[str], memory: CallMemory
    ) -> None:
        self._tokenizer, self._plan, self._memory = tokenizer, plan, memory
        self._tokens: list[int] = []
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._scanner = Scanner()
        self._builder = MessageBuilder([*stop, plan.end_text], plan.tools, single=plan.single_call)
        self._constraint = Constraint(plan.rules, self._scanner)
        kind = HarmonyReader if plan.style == HARMONY else Reader
        self._reader = kind(plan, self._scanner, self._builder, self._constraint)
        self._reading = self._reader.read(skip_space=tokenizer.adds_space and plan.start == "fresh")
        next(self._reading, None)

        self._loops = LoopDetector() if plan.controls else None
        self._budget = plan.budget
        self._closed_by_force = False
        self._forced_tokens = 0
        self._undecided_tokens = 0
        self.constrained = plan.rules is not None
        self.reasoning_tokens = 0
        """The tokens between the markers."""
        self.completed = False
        """After `finish`: thinking was closed and no call was cut."""

    @property
    def done(self) -> bool:
        """The reply is over, though the model has not written a stop token."""
        return self._builder.over or self._reader.new_turn or self._constraint.satisfied

    @property
    def stop_string(self) -> str | None:
        matched = self._builder.stop_string
        return None if matched == self._plan.end_text else matched

    def push(self, token: int) -> list[Delta]:
        self._tokens.append(token)
        self._constraint.consume(token)
        was_thinking = self._reader.thinking
        if text := self._decoder.decode(self._tokenizer.token_bytes(token)):
            self._scanner.feed(text)
            next(self._reading, None)
        if self._forced_tokens:
            self._forced_tokens -= 1
        elif was_thinking and self._reader.thinking:
            self._count_reasoning(token)
        else:
            self._undecided_tokens = 0
        return self._builder.take_deltas()

    def take_forced(self) -> Sequence[int]:
        """The tokens that close the thought, once its budget is spent or it is in a loop."""
        style, reader = self._plan.style, self._reader
        if not style or self._budget is None or self._forced_tokens:
            return ()
        excess = self.reasoning_tokens - self._budget
        # A character takes at most three more tokens to finish.
        inside_character = bool(self._decoder.getstate()[0]) and excess < 3
        if not reader.thinking or reader.undecided or excess < 0 or inside_character:
            return ()
        # A model that thinks again after that is sent straight to its answer.
        may_call = self._plan.calls is not None and not self._closed_by_force
        closing = self._tokenizer.encode_more(style.end(may_call=may_call))
        self._forced_tokens = len(closing)
        self._closed_by_force = reader.closing_is_forced = True
        return closing

    def answer_now(self) -> None:
        """Spends what is left of the thinking budget. Any thread may call it."""
        self._budget = self.reasoning_tokens

    def allowed(self) -> NDArray[np.int32] | None:
        """A bit mask of the tokens that may come next. None if all may."""
        return self._constraint.allowed()

    def inevitable(self) -> list[int]:
        """The next tokens, as far as the grammar allows only one text."""
        return self._constraint.inevitable()

    def finish(self, ended: bool) -> list[Delta]:
        """Returns the deltas that were held back. `ended` is false if a limit cut the reply."""
        reader, builder = self._reader, self._builder
        # A character that a limit split is dropped, and not shown as a replacement character.
        if ended:
            self._scanner.feed(self._decoder.decode(b"", final=True))
        self._scanner.close(cut=not ended)
        next(self._reading, None)
        if ended and reader.thinking:
            builder.answer_with_reasoning()
        builder.flush()
        self.completed = not reader.unfinished and not builder.call_open
        if ended and self.completed:
            self._remember_calls()
        return builder.take_deltas()

    def message(self) -> Message:
        return self._builder.message()

    def _count_reasoning(self, token: int) -> None:
        """Tokens after a closing marker count only once that marker turns out to be quoted."""
        self._undecided_tokens += 1
        if not self._reader.undecided:
            self.reasoning_tokens += self._undecided_tokens
            self._undecided_tokens = 0
        if self._loops:
            self._loops.push(token)
            if self._loops.looping:
                self._budget, self._loops = self.reasoning_tokens, None

    def _remember_calls(self) -> None:
        """Keeps the sampled tokens for replay, if they end with the calls that the client got."""
        reader, builder, plan = self._reader, self._builder, self._plan
        stopped_early = builder.over or reader.new_turn
        whole = builder.calls_last and not stopped_early and not self._constraint.dropped_text
        if reader.calls_offset is not None and whole and not plan.continues:
            thought = 0 if plan.open_thought else reader.thought_offset
            self._memory.remember(
                SampledTurn(
                    builder.message(), self._tokens, plan.open_thought, thought, reader.calls_offset
                )
            )
