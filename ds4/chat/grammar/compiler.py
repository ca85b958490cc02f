"""Compiles grammars against one model's vocabulary, and keeps the recent ones."""

import threading
from functools import cache, lru_cache

from llguidance import LLMatcher, LLParserLimits

from ds4.cancellation import check_cancelled
from ds4.chat.grammar.inputs import JsonSpelling, RawSpelling, Spelling
from ds4.chat.grammar.lark import SchemaError
from ds4.chat.grammar.masks import Vocabulary
from ds4.chat.prompt.escaping import Escaper
from ds4.chat.tokenizer import Tokenizer
from ds4.errors import RequestError


class Compiler:
    """Safe to use from several threads."""

    def __init__(self, tokenizer: Tokenizer, escaper: Escaper, stops: list[int], size: int) -> None:
        """`escaper` knows the control tokens that no grammar may match as text."""
        self._tokenizer, self._escaper, self._stops, self._size = tokenizer, escaper, stops, size
        self._lock = threading.Lock()
        self._vocabulary: Vocabulary | None = None
        self.compile = lru_cache(maxsize=32)(self._compile)
        """Gives a shared matcher, which the caller must copy before use. Raises SchemaError."""
        self.spelling = cache(self._spelling)
        """Takes the marker that ends a raw string, or None for a JSON string."""

    def vocabulary(self) -> Vocabulary:
        """Built at the first request that needs it, to keep it out of start-up."""
        if not self._stops:
            raise RequestError("a model that has no stop token cannot follow a schema")
        with self._lock:
            if self._vocabulary is None:
                controls = self._escaper.controls.values()
                self._vocabulary = Vocabulary(
                    self._tokenizer.token_bytes, self._size, self._encode, self._stops, controls
                )
            return self._vocabulary

    def _compile(self, lark: str) -> LLMatcher:
        check_cancelled()
        limits = LLParserLimits(verbose_errors=False)
        matcher = LLMatcher(self.vocabulary().trie, lark, log_level=0, limits=limits)
        if matcher.is_error():
            raise schema_error(matcher.get_error())
        return matcher

    def _spelling(self, end: str | None) -> Spelling:
        vocabulary = self.vocabulary()
        return JsonSpelling(vocabulary) if end is None else RawSpelling(vocabulary, end)

    def _encode(self, text: str) -> list[int]:
        return self._escaper.encode(self._escaper.escape(text), first=False)


def schema_error(report: str) -> SchemaError:
    """Keeps the cause from llguidance's report, which goes on with an excerpt of the grammar."""
    first, *rest = report.splitlines()
    details = [line.removeprefix("error: ") for line in rest if line.startswith("error: ")]
    return SchemaError(" ".join([first.rpartition("compile JSON schema: ")[2], *details[:1]]))
