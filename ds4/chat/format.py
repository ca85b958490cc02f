"""A model's way of chatting: prompts on the way in, parsed replies on the way out."""

import logging
from collections.abc import Callable, Sequence
from datetime import datetime

from ds4.chat.conversation import Chat, Message
from ds4.chat.discovery.thinking import find_thinker
from ds4.chat.grammar.rules import RuleMaker
from ds4.chat.output.markers import control_spellings, turn_ends
from ds4.chat.output.parser import ReplyParser
from ds4.chat.output.stops import find_stop_ids
from ds4.chat.prompt.capabilities import learn_capabilities
from ds4.chat.prompt.escaping import Escaper
from ds4.chat.prompt.length import refuse_if_far_too_long
from ds4.chat.prompt.plan import Prompt, ReplyPlan
from ds4.chat.prompt.prediction import find_marks, locate_message, predict_prefix, with_reply
from ds4.chat.prompt.rendering import Opening, Renderer, Rendering
from ds4.chat.prompt.replay import CallMemory
from ds4.chat.prompt.template import CHATML_END, Template
from ds4.chat.tokenizer import Tokenizer, whole_characters
from ds4.errors import RequestError

logger = logging.getLogger(__name__)


class ChatFormat:
    """Safe to use from several threads."""

    def __init__(
        self,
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
        self.template = template = Template(tokenizer)
        self.thinker = thinker = find_thinker(template, tokenizer)
        self.capabilities = capabilities = learn_capabilities(template, tokenizer, thinker)
        spellings = control_spellings(tokenizer, template, thinker.style, capabilities)
        self._escaper = escaper = Escaper(tokenizer, spellings)
        ends = turn_ends(template, escaper, thinker.style, capabilities)
        self.stop_ids = find_stop_ids(tokenizer, vocabulary, ends)
        self.thinks = thinker.thinks
        # The ChatML fallback closes a turn with plain text if the vocabulary has no token for it.
        self._end_text = CHATML_END if template.is_fallback and not ends else ""

        tools = capabilities.tools
        call_token = tokenizer.added.get(tools.format.openers[0]) if tools.format.inline else None
        call_ending = tools.ending
        for stop in self.stop_ids.tokens:
            call_ending = call_ending.partition(stop.text)[0] if stop.text else call_ending
        self._memory = CallMemory(tokenizer, escaper)
        self._renderer = Renderer(
            template, thinker, capabilities, escaper, self._memory, call_token, call_ending
        )
        self._rules = RuleMaker(
            tokenizer, thinker, capabilities, escaper, self.stop_ids, vocabulary
        )

    def prompt(self, chat: Chat) -> Prompt:
        try:
            rendering = self._rendering(chat)
            opening = rendering.opening()
            text = self._escaper.unescape(opening.text)
            self._check_length(text, "messages")
            plan = self._plan(chat, rendering, opening)
        except RecursionError:
            raise RequestError("the request's JSON is nested too deeply", "messages") from None
        tokens = self._escaper.encode(opening.text)
        if not tokens:
            raise RequestError("the messages make an empty prompt", "messages")
        marks = find_marks(rendering, self._escaper, opening.text, tokens)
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
        self._check_length(self._escaper.unescape(text), "messages")
        return len(self._escaper.encode(text))

    def next_prefix(self, chat: Chat, reply: Message) -> Prompt | None:
        """What the conversation's next prompt will start with. None if that cannot be told."""
        try:
            prefix = predict_prefix(self._rendering(with_reply(chat, reply)), self._escaper)
        except Exception:  # A prediction only saves time, so its failure must cost no more.
            logger.debug("The next prompt cannot be predicted", exc_info=True)
            return None
        return prefix if prefix.tokens else None

    def message_at(self, chat: Chat, position: int) -> int | None:
        """The index of the message that a token of the prompt lies in, or follows."""
        try:
            return locate_message(chat, position, self._escaper, self._render)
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

    def _rendering(self, chat: Chat) -> Rendering:
        return Rendering(self._renderer, chat, think=self._think, now=self._clock())

    def _render(self, chat: Chat) -> str:
        return self._rendering(chat).opening().text

    def _plan(self, chat: Chat, rendering: Rendering, opening: Opening) -> ReplyPlan:
        tools, choice = self.capabilities.tools, chat.tool_choice
        single = not choice.parallel or choice.name is not None or not tools.parallel
        return ReplyPlan(
            start=opening.start,
            style=self.thinker.style,
            open_thought=opening.open_thought,
            continues=opening.written is not None,
            budget=chat.thinking.budget,
            calls=tools.format if rendering.may_call else None,
            tools=chat.tools if rendering.may_call else (),
            single_call=single,
            json_answer=chat.schema is not None,
            rules=self._rules.make(chat, rendering, opening, single_call=single),
            end_text=self._end_text,
        )
