"""Builds a chat's prompt: decides what is rendered, renders it once, and tokenizes it."""

import json
import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from datetime import datetime
from functools import partial

from ds4.chat.conversation import Chat, Image, Message
from ds4.chat.encoding.encoder import Encoder, Encoding
from ds4.chat.encoding.limits import check_total_length
from ds4.chat.images.placement import check_image_count, without_images
from ds4.chat.output.thinking import THINK_TAGS
from ds4.chat.prompt.plan import Prompt, ReplyPlan
from ds4.chat.prompt.prediction.marks import MarkFinder
from ds4.chat.prompt.prediction.prefix import locate_message, predict_prefix, with_reply
from ds4.chat.prompt.rendering import Opening, Renderer, Rendering
from ds4.chat.prompt.roles import split_inline_reasoning
from ds4.chat.prompt.truncation import cut_points, shortened
from ds4.chat.tokenizer import Tokenizer
from ds4.errors import ContextOverflowError, RequestError

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Encoded:
    chat: Chat
    rendering: Rendering
    opening: Opening
    encoding: Encoding


@dataclass(kw_only=True, eq=False)
class PromptBuilder(ABC):
    """The part of `ChatFormat` that takes chats. One that cannot be served raises RequestError."""

    tokenizer: Tokenizer
    renderer: Renderer
    encoder: Encoder
    thinks_by_default: bool
    context: int | None
    clock: Callable[[], datetime]
    vision_refusal: str
    """Why the model cannot see, if it cannot."""

    def __post_init__(self) -> None:
        self._marks = MarkFinder(self.renderer, self.encoder, self._rendering)

    def prompt(self, chat: Chat) -> Prompt:
        with _deep_json_refused():
            encoded = self._encode_to_fit(chat)
            served, rendering, encoding = encoded.chat, encoded.rendering, encoded.encoding
            by_default = bool(served.continue_last) and chat.continue_last is None
            try:
                plan = self._plan(served, rendering, encoded.opening)
            except RequestError:
                if not by_default:
                    raise
                # Text that does not fit the schema cannot be the start of this reply.
                return self.prompt(replace(chat, continue_last=False))
        if not encoding.tokens:
            raise RequestError("the messages make an empty prompt", "messages")
        tokens, images = rendering.images.resolve(encoding.tokens)
        if self.renderer.images and (self.context is None or len(tokens) < self.context):
            self.renderer.images.check_new(served)
        return Prompt(
            tokens,
            partial(self.renderer.escaper.unescape, rendering.images.readable(encoding.text)),
            self._marks.of_prompt(rendering, encoding),
            plan,
            chat=served,
            may_be_finished=by_default and encoded.opening.start == "answering",
            images=images,
        )

    def count(self, chat: Chat) -> int:
        """The number of tokens in the chat's prompt."""
        with _deep_json_refused():
            return len(self._encode_to_fit(chat).encoding.tokens)

    def prompt_text(self, chat: Chat) -> str:
        """The chat's prompt as text, with no turn dropped. Nothing is tokenized."""
        with _deep_json_refused():
            rendering = self._rendering(self._admitted(chat), self.thinks_by_default)
            text = rendering.images.readable(rendering.opening().text)
            return self.renderer.escaper.unescape(text)

    def next_prefix(self, chat: Chat, reply: Message) -> Prompt | None:
        """What the conversation's next prompt will start with. None if that cannot be told."""
        try:
            history = with_reply(self._admitted(chat), reply)
            rendering = self._rendering(history, self.thinks_by_default, predicting=True)
            encoding, length = predict_prefix(rendering, self.encoder)
            marks = self._marks.of_prefix(rendering, encoding)
        except Exception:  # A prediction only saves time, so a failure must not fail anything.
            logger.debug("The next prompt cannot be predicted", exc_info=True)
            return None
        tokens, images = rendering.images.resolve(encoding.tokens[:length])
        marks = tuple(mark for mark in marks if mark <= length)
        spell = partial(self.tokenizer.decode, tokens)
        return Prompt(tokens, spell, marks, images=images) if tokens else None

    def message_at(self, chat: Chat, position: int) -> int | None:
        """The index of the message that a token of the prompt lies in, or follows."""
        try:
            return locate_message(self._admitted(chat), position, self.encoder, self._render)
        except RequestError:
            return None

    @abstractmethod
    def _plan(self, chat: Chat, rendering: Rendering, opening: Opening) -> ReplyPlan:
        """Says how the reply to a rendered chat is to be read and constrained."""

    def _encode_to_fit(self, chat: Chat) -> _Encoded:
        """The result is still too long if the chat may not, or cannot, be shortened enough."""
        chat = self._admitted(chat)
        if not chat.truncate or self.context is None or not cut_points(chat):
            return self._encode(chat)
        with suppress(ContextOverflowError):
            if len((whole := self._encode(chat)).encoding.tokens) < self.context:
                return whole
        most_tokens = self.context - self.context // 8  # The rest is left for the reply.
        shorter = chat
        for shorter in shortened(chat, most_tokens, self._count_part):
            with suppress(ContextOverflowError):
                if len((encoded := self._encode(shorter)).encoding.tokens) <= most_tokens:
                    return encoded
        return self._encode(shorter)

    def _encode(self, chat: Chat) -> _Encoded:
        rendering = self._rendering(chat, self.thinks_by_default)
        opening = rendering.opening()
        encoding = self.encoder.encode(opening.text, "messages", self.context)
        return _Encoded(chat, rendering, opening, encoding)

    def _count_part(self, part: str | Image) -> int:
        if isinstance(part, Image):
            return self.renderer.images.read(part)[1].placeholders if self.renderer.images else 0
        try:
            return len(self.encoder.encode(part, "messages", self.context, literals=False).tokens)
        except ContextOverflowError:
            return len(part)

    def _admitted(self, chat: Chat) -> Chat:
        """The chat as this model takes it. One that is far too large is refused."""
        if self.renderer.images is None:
            chat = without_images(chat, self.vision_refusal)
        check_image_count(chat)
        texts = []
        for message in chat.messages:
            texts += [message.content, message.reasoning or ""]
            texts += [call.arguments for call in message.tool_calls]
        check_total_length(texts, self.tokenizer, self.context, "messages")
        return _decided(chat)

    def _rendering(self, chat: Chat, think: bool, predicting: bool = False) -> Rendering:
        return Rendering(self.renderer, chat, think=think, now=self.clock(), predicting=predicting)

    def _render(self, chat: Chat) -> str:
        return self._rendering(chat, self.thinks_by_default).opening().text


def _decided(chat: Chat) -> Chat:
    """The chat, with `continue_last` true only if its last message is to be continued."""
    last = chat.messages[-1] if chat.messages else None
    if last is None or last.role != "assistant" or last.tool_calls:
        return replace(chat, continue_last=False)
    if chat.continue_last is not None:
        return chat
    text = split_inline_reasoning(last, THINK_TAGS).content.strip()
    finished = (
        chat.tool_choice.mode == "required"
        or chat.template_options.get("add_generation_prompt") is True
        or (chat.schema is not None and bool(text) and not _is_unfinished_json(text))
    )
    return replace(chat, continue_last=not finished)


def _is_unfinished_json(text: str) -> bool:
    try:
        json.loads(text)
    except ValueError:
        return text[0] in '{["'
    return False


@contextmanager
def _deep_json_refused() -> Iterator[None]:
    try:
        yield
    except RecursionError:
        raise RequestError("the request's JSON is nested too deeply", "messages") from None
