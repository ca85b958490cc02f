"""Follows one reply token by token, on the engine thread."""

import codecs
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from ds4.chat.conversation import Message
from ds4.chat.grammar.constraint import Constraint
from ds4.chat.output.deltas import Delta
from ds4.chat.output.harmony import HarmonyReader
from ds4.chat.output.reader import Reader
from ds4.chat.output.reply import Reply
from ds4.chat.output.scanner import Scanner
from ds4.chat.output.thinking import HARMONY
from ds4.chat.prompt.plan import ReplyPlan
from ds4.chat.prompt.replay import CallMemory, SampledTurn
from ds4.chat.tokenizer import Tokenizer


class ReplyParser:
    def __init__(
        self, tokenizer: Tokenizer, plan: ReplyPlan, stop: Sequence[str], memory: CallMemory
    ) -> None:
        self._tokenizer, self._plan, self._memory = tokenizer, plan, memory
        self._tokens: list[int] = []
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._scanner = Scanner()
        self._reply = Reply([*stop, plan.end_text], plan.tools, single=plan.single_call)
        self._constraint = Constraint(plan.rules, self._scanner)
        kind = HarmonyReader if plan.style == HARMONY else Reader
        self._reader = kind(plan, self._scanner, self._reply, self._constraint)
        self._reading = self._reader.read(skip_space=tokenizer.adds_space and plan.start == "fresh")
        next(self._reading, None)

        # A model that thinks again after its budget ran out is sent straight to its answer.
        self._closings = [
            tokenizer.encode_more(plan.style.end(may_call=may_call))
            for may_call in (plan.calls is not None, False)
            if plan.style and plan.budget is not None
        ]
        self._forced = 0
        self.constrained = plan.rules is not None
        self.reasoning_tokens = 0
        """The tokens between the markers."""
        self.completed = False
        """After `finish`: thinking was closed and no call was cut."""

    @property
    def done(self) -> bool:
        return self._reply.over or self._constraint.satisfied

    @property
    def stop_string(self) -> str | None:
        matched = self._reply.stop_string
        return None if matched == self._plan.end_text else matched

    def push(self, token: int) -> list[Delta]:
        self._tokens.append(token)
        self._constraint.consume(token)
        was_thinking = self._reader.thinking
        if text := self._decoder.decode(self._tokenizer.token_bytes(token)):
            self._scanner.feed(text)
            next(self._reading, None)
        if self._forced:
            self._forced -= 1
        elif was_thinking and self._reader.thinking:
            self.reasoning_tokens += 1
        return self._reply.take_deltas()

    def take_forced(self) -> Sequence[int]:
        """The tokens that close the thought, once its budget is spent."""
        if not self._closings or self._forced or not self._reader.thinking:
            return ()
        spent = self.reasoning_tokens - (self._plan.budget or 0)
        # A character takes at most three more tokens to finish.
        inside_character = bool(self._decoder.getstate()[0]) and spent < 3
        if spent < 0 or inside_character or self._reply.call_count:
            return ()
        closing = self._closings.pop(0)
        self._forced = len(closing)
        return closing

    def allowed(self) -> NDArray[np.int32] | None:
        return self._constraint.allowed()

    def finish(self, ended: bool) -> list[Delta]:
        """`ended` is false if a limit cut the reply."""
        reader, reply = self._reader, self._reply
        if ended:  # A limit inside a character leaves no stray byte: the character is dropped.
            self._scanner.feed(self._decoder.decode(b"", final=True))
        self._scanner.close(cut=not ended)
        next(self._reading, None)
        if ended and reader.thinking:
            reply.answer_with_reasoning()
        reply.flush()
        self.completed = not reader.unfinished and not reply.call_open
        if ended and self.completed:
            self._remember_calls()
        return reply.take_deltas()

    def message(self) -> Message:
        return self._reply.message()

    def _remember_calls(self) -> None:
        reader, reply, plan = self._reader, self._reply, self._plan
        whole = reply.calls_last and not reply.over and not self._constraint.dropped_text
        if reader.calls_offset is not None and whole and not plan.continues:
            thought = 0 if plan.open_thought else reader.thought_offset
            self._memory.remember(
                SampledTurn(
                    reply.message(), self._tokens, plan.open_thought, thought, reader.calls_offset
                )
            )
