"""Compiles grammars against one model's vocabulary, and keeps the recent ones."""

import threading
from functools import cache, partial
from operator import itemgetter

from cachetools import LRUCache, cached
from llguidance import LLMatcher, LLParserLimits

from ds4.cancellation import check_cancelled
from ds4.chat.grammar.inputs import JsonSpelling, RawSpelling, Spelling
from ds4.chat.grammar.lark import SchemaError
from ds4.chat.grammar.limits import MAX_ITEMS_IN_ROW, check_grammar_length
from ds4.chat.grammar.masks import Vocabulary
from ds4.chat.prompt.escaping import Escaper
from ds4.chat.tokenizer import Tokenizer
from ds4.errors import RequestError

_KEPT_CHARACTERS = 1_000_000
"""The total length of the grammars kept. Compiled, a character takes up to a few hundred bytes."""
_KEPT_GRAMMARS = 32


class Compiler:
    """Safe to use from several threads."""

    def __init__(self, tokenizer: Tokenizer, escaper: Escaper, stops: list[int], size: int) -> None:
        """`escaper` knows the control tokens that no grammar may match as text."""
        self._tokenizer, self._escaper, self._stops, self._size = tokenizer, escaper, stops, size
        self._lock = threading.Lock()
        self._vocabulary: Vocabulary | None = None
        recent = LRUCache[object, tuple[LLMatcher, int]](_KEPT_CHARACTERS, itemgetter(1))
        self._compiled = cached(recent, lock=threading.Lock())(self._compile)
        self.spelling = cache(self._spelling)
        """Takes the marker that ends a raw string, or None for a JSON string."""

    def vocabulary(self) -> Vocabulary:
        """Built at the first call, during which no other thread can run."""
        if not self._stops:
            raise RequestError("a model that has no stop token cannot follow a schema")
        with self._lock:
            if self._vocabulary is None:
                controls = self._escaper.controls.values()
                # The collector cannot see into llguidance's trie, which holds this function. If it
                # referred back to the compiler, the trie and the tokenizer would never be freed.
                encode = partial(_encode, self._escaper)
                self._vocabulary = Vocabulary(
                    self._tokenizer.token_bytes, self._size, encode, self._stops, controls
                )
            return self._vocabulary

    def compile(self, lark: str) -> LLMatcher:
        """Gives a shared matcher, which the caller must copy before use. Raises SchemaError."""
        return self._compiled(lark)[0]

    def _compile(self, lark: str) -> tuple[LLMatcher, int]:
        """Returns the matcher, and the size that it counts as among the recent grammars."""
        check_grammar_length(lark)
        check_cancelled()
        limits = LLParserLimits(max_items_in_row=MAX_ITEMS_IN_ROW, verbose_errors=False)
        matcher = LLMatcher(self.vocabulary().trie, lark, log_level=0, limits=limits)
        if matcher.is_error():
            raise schema_error(matcher.get_error())
        check_cancelled()  # A grammar that nobody waited for must not fill the cache.
        # With a floor under each size, the limit on the total also limits the count.
        return matcher, max(len(lark), _KEPT_CHARACTERS // _KEPT_GRAMMARS)

    def _spelling(self, end: str | None) -> Spelling:
        vocabulary = self.vocabulary()
        return JsonSpelling(vocabulary) if end is None else RawSpelling(vocabulary, end)


def _encode(escaper: Escaper, text: str) -> list[int]:
    return escaper.encode(escaper.escape(text), first=False)


def schema_error(report: str) -> SchemaError:
    """Keeps the cause from llguidance's report, which goes on with an excerpt of the grammar."""
    first, *rest = report.splitlines()
    details = [line.removeprefix("error: ") for line in rest if line.startswith("error: ")]
    return SchemaError(" ".join([first.rpartition("compile JSON schema: ")[2], *details[:1]]))
