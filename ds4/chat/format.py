"""A model's way of chatting: prompts on the way in, parsed replies on the way out."""

import logging
from collections.abc import Callable, Sequence
from datetime import datetime
from pathlib import Path

from ds4.chat.conversation import Chat, Message
from ds4.chat.dialect import learn_dialect
from ds4.chat.grammar.rules import RuleMaker
from ds4.chat.output.parser import ReplyParser
from ds4.chat.prompt.length import refuse_if_far_too_long
from ds4.chat.prompt.plan import Prompt, ReplyPlan
from ds4.chat.prompt.prediction import find_marks, locate_message, predict_prefix, with_reply
from ds4.chat.prompt.rendering import Draft, Opening
from ds4.chat.prompt.replay import CallMemory
from ds4.chat.tokenizer import Tokenizer, whole_characters
from ds4.errors import RequestError

logger = logging.getLogger(__name__)


class ChatFormat:
    """Safe to use from several threads."""

    def __init__(
        self,
        folder: Path,
        tokenizer: Tokenizer,
        *,
        vocabulary: int,
        think: bool,
        context: int | None = None,
        clock: Callable[[], datetime] = datetime.now,
    ) -> None:
        """`vocabulary` is the width of the logits, and `think` the default for requests.

        A prompt far past `context` is refused before all of it is tokenized.
        """
        self._context = context
        self._tokenizer, self._think, self._clock = tokenizer, think, clock
        self._dialect = learn_dialect(folder, tokenizer, vocabulary)
        self._shield = self._dialect.shield
        self._memory = CallMemory(tokenizer, self._shield)
        self._rules = RuleMaker(tokenizer, self._dialect, vocabulary)
        self.stop_ids = self._dialect.stop_ids
        self.thinks = self._dialect.thinker.thinks
        self.calls_tools = self._dialect.habits.tools is not None

    def prompt(self, chat: Chat) -> Prompt:
        try:
            draft = self._draft(chat)
            opening = draft.opening()
            text = self._shield.reveal(opening.text)
            self._check_length(text, "messages")
            plan = self._plan(chat, draft, opening)
        except RecursionError:
            raise RequestError("the request's JSON is nested too deeply", "messages") from None
        tokens = self._shield.encode(opening.text)
        if not tokens:
            raise RequestError("the messages make an empty prompt", "messages")
        marks = find_marks(draft, self._shield, opening.text, tokens)
        return Prompt(tokens, text, marks, plan)

    def raw_prompt(self, text: str) -> Prompt:
        """Here a control token's spelling is that token."""
        self._check_length(text, "prompt")
        return Prompt(self._tokenizer.encode_document(text), whole_characters(text))

    def count(self, chat: Chat) -> int:
        try:
            text = self._render(chat)
        except RecursionError:
            raise RequestError("the request's JSON is nested too deeply", "messages") from None
        self._check_length(self._shield.reveal(text), "messages")
        return len(self._shield.encode(text))

    def next_prefix(self, chat: Chat, reply: Message) -> Prompt | None:
        """What the conversation's next prompt will start with. None if that cannot be told."""
        try:
            prefix = predict_prefix(self._draft(with_reply(chat, reply)), self._shield)
        except Exception:  # A prediction only saves time, so its failure must cost no more.
            logger.debug("The next prompt cannot be predicted", exc_info=True)
            return None
        return prefix if prefix.tokens else None

    def message_at(self, chat: Chat, position: int) -> int | None:
        """The index of the message that a token of the prompt lies in, or follows."""
        try:
            return locate_message(chat, position, self._shield, self._render)
        except RequestError:
            return None

    def parser(self, prompt: Prompt, stop: Sequence[str]) -> ReplyParser:
        return ReplyParser(self._tokenizer, prompt.plan, stop, self._memory)

    def raw_parser(self, stop: Sequence[str]) -> ReplyParser:
        return ReplyParser(self._tokenizer, ReplyPlan(), stop, self._memory)

    def token_bytes(self, id: int) -> bytes:
        return self._tokenizer.token_bytes(id)

    def decode(self, tokens: Sequence[int]) -> str:
        return self._tokenizer.decode(tokens)

    def _check_length(self, text: str, field: str) -> None:
        if self._context is not None:
            refuse_if_far_too_long(text, self._tokenizer, self._context, field)

    def _draft(self, chat: Chat) -> Draft:
        return Draft(self._dialect, self._memory, chat, think=self._think, now=self._clock())

    def _render(self, chat: Chat) -> str:
        return self._draft(chat).opening().text

    def _plan(self, chat: Chat, draft: Draft, opening: Opening) -> ReplyPlan:
        habits, choice = self._dialect.habits.tools, chat.tool_choice
        single = not choice.parallel or choice.name is not None or not (habits and habits.parallel)
        return ReplyPlan(
            start=opening.start,
            style=self._dialect.thinker.style,
            open_thought=opening.open_thought,
            continues=opening.written is not None,
            budget=chat.thinking.budget,
            calls=habits.format if habits and draft.may_call else None,
            tools=chat.tools if draft.may_call else (),
            single_call=single,
            json_answer=chat.schema is not None,
            rules=self._rules.make(chat, draft, opening, single_call=single),
            end_text=self._dialect.end_text,
        )
