"""Gathers all that a reply may copy from, before the request reaches the engine thread."""

import hashlib
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial

import numpy as np
from cachetools import LRUCache

from ds4.chat.conversation import Tool
from ds4.chat.format import ChatFormat
from ds4.chat.prompt.plan import Prompt
from ds4.chat.tools.base import CallFormat
from ds4.chat.tools.reading.notation import escape
from ds4.errors import RequestError
from ds4.speculate.lookup.index import KEY_TOKENS, Index
from ds4.speculate.lookup.views import plain_views
from ds4.tokens import ModelInput, Tokens, as_tokens, common_prefix

BREAK = -1
"""Stands between two texts, and ends a draft."""
OPENING = -2
"""A break before a text that is likely to be copied whole, once its first token has come."""

MOST_VIEWED_CHARACTERS = 1 << 18
"""Only the latest messages get views, up to this much text. The rest are still in the prompt."""
CACHE_BYTES = 8 << 20
_ENTRY_BYTES = 400
_MOST_MARKED_UP_KEYS = 16


class Sources:
    """The prompt, its views and a prediction as one indexed text. Choices share it, unchanged."""

    def __init__(
        self, prompt: Iterable[int], views: Iterable[Tokens] = (), prediction: Iterable[int] = ()
    ) -> None:
        """Each of `views` starts with a break. Of two equal matches, the later text is copied."""
        self.text = text = as_tokens([BREAK] * KEY_TOKENS) + as_tokens(prompt)
        self.prompt_length = len(text) - KEY_TOKENS
        for view in views:
            text += view
        text.append(OPENING)
        start = len(text)
        text += as_tokens(prediction)
        self.prediction = range(start, len(text))
        text.append(BREAK)
        array = np.frombuffer(text, np.intc)
        self.openings = np.flatnonzero(array[:-2] == OPENING) + 2
        """The position after the first token of each text that follows an `OPENING`."""
        self.index = Index(array)


class SourceBuilder:
    """Tokenizes each message's views once. Safe to use from several threads."""

    def __init__(self, chats: ChatFormat) -> None:
        self._chats = chats
        self._cache = LRUCache[bytes, "Tokens"](CACHE_BYTES, _size_in_bytes)
        self._lock = threading.Lock()

    def build(self, prompt: Prompt, prediction: str = "") -> Sources:
        """`prediction` is what the client expects most of the reply to be."""
        plan, views = prompt.plan, []
        escaped = plan.json_answer or bool(plan.calls and plan.calls.escapes_strings)
        for text in _latest_texts(prompt):
            views.append(self._cached((text, escaped), partial(self._views, text, escaped)))
        views.reverse()
        if plan.calls and plan.tools:
            calls = [(tool.name, _keys(tool)) for tool in plan.tools]
            views.append(self._cached(calls, partial(self._markup, plan.calls, calls)))
        # An image's rows have negative keys, which no draft can copy.
        keys = ModelInput.copy_of(prompt.model_input()).keys
        return Sources(keys, views, self._tokens(prediction[:MOST_VIEWED_CHARACTERS]))

    def _cached(self, subject: object, make: Callable[[], Tokens]) -> Tokens:
        key = hashlib.sha256(repr(subject).encode()).digest()
        with self._lock:
            tokens = self._cache.get(key)
        if tokens is None:
            tokens = make()
            with self._lock, suppress(ValueError):  # It is larger than the whole cache.
                self._cache[key] = tokens
        return tokens

    def _views(self, text: str, escaped: bool) -> Tokens:
        views = plain_views(text)
        if escaped:
            views += [escape(view) for view in views or [text] if "\n" in view or '"' in view]
        return as_tokens(token for view in views for token in (BREAK, *self._tokens(view)))

    def _markup(self, format: CallFormat, calls: Sequence[tuple[str, list[str]]]) -> Tokens:
        """What the format puts before, between and after the values of each tool's call."""
        heads, others = [], []
        for name, (first, *rest) in calls:
            head, _, tail = format.example(name, first, "VALUE", "").rpartition("VALUE")
            heads.append(head)
            others += [*map(format.between_strings, rest), tail]
        tokens = as_tokens(())
        for text in dict.fromkeys([*others, *heads]):
            tokens.extend([BREAK, *self._tokens(text, markup=True)])
        starts = [as_tokens([OPENING, *self._tokens(head, markup=True)]) for head in heads]
        return tokens + starts[0][: min(common_prefix(starts[0], each) for each in starts)]

    def _tokens(self, text: str, markup: bool = False) -> list[int]:
        """Text that is too long to tokenize is left out, as a draft only saves time."""
        with suppress(RequestError):
            return self._chats.tokenize(text, parse_special=markup) if text else []
        return []


def _latest_texts(prompt: Prompt) -> Iterator[str]:
    """The messages that get views, the latest first, and each text once."""
    left = MOST_VIEWED_CHARACTERS
    messages = prompt.chat.messages if prompt.chat else ()
    for text in dict.fromkeys(message.content for message in reversed(messages)):
        if text and len(text) <= left:
            left -= len(text)
            yield text


def _keys(tool: Tool) -> list[str]:
    properties = tool.parameters.get("properties")
    keys = list(properties) if isinstance(properties, dict) else []
    return keys[:_MOST_MARKED_UP_KEYS] or [""]


def _size_in_bytes(tokens: Tokens) -> int:
    return _ENTRY_BYTES + tokens.itemsize * len(tokens)
