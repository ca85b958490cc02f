"""Refuses a text that is far too long, after tokenizing only a little of it."""

from collections.abc import Sequence
from typing import NoReturn

from ds4.cancellation import check_cancelled
from ds4.chat.tokenizer import Tokenizer
from ds4.errors import ContextOverflowError, RequestError

MAX_CHARACTERS = 8_000_000
"""About twice the text that a context of a million tokens holds."""
MAX_UNCUT_CHARACTERS = 1_500_000
"""The tokenizer needs over 100 bytes for each character that it is given at once."""

_SLICE_CHARACTERS = 1 << 16
_EXACT_CHARACTERS = 1 << 18
_EXACT_CHARACTERS_PER_TOKEN = 8


def check_total_length(
    texts: Sequence[str], tokenizer: Tokenizer, context: int | None, field: str
) -> None:
    """Refuses the texts of one request before they are copied, if they are too long in all."""
    longest = max(texts, key=len, default="")
    Limits(tokenizer, longest, context, field).check_characters(sum(map(len, texts)))


class Limits:
    """The limits for one text. Where an error gives a number of tokens, that is an estimate."""

    def __init__(self, tokenizer: Tokenizer, text: str, context: int | None, field: str) -> None:
        """Without a `context`, only characters are limited. `field` is named in errors."""
        self._tokenizer, self._text, self._field = tokenizer, text, field
        # Text of an ordinary length is counted to its end, even if it overflows the context.
        exact = max(_EXACT_CHARACTERS, _EXACT_CHARACTERS_PER_TOKEN * (context or 0))
        self._context, self._stops_early = context, len(text) > exact

    def check_characters(self, characters: int) -> None:
        """`characters` counts the text, and any others that it is sent with."""
        if characters > MAX_CHARACTERS:
            self._refuse(0, characters, f"{characters} characters > {MAX_CHARACTERS} maximum")

    def check_piece(self, start: int, end: int, tokens_before: int) -> None:
        """Call before tokenizing a piece of the text."""
        if end - start > MAX_UNCUT_CHARACTERS:
            cause = f"{end - start} characters with no break between words"
            self._refuse(start, end - start, f"{cause} > {MAX_UNCUT_CHARACTERS} maximum")
        if self._context is None or not self._stops_early:
            return
        tokens = tokens_before
        for done in range(start, end, _SLICE_CHARACTERS):
            if tokens > 2 * self._context:
                estimate = tokens * len(self._text) // done
                raise ContextOverflowError(estimate, self._context - 1, self._field)
            if end - start > _EXACT_CHARACTERS:
                tokens += self._count_slice(done)

    def _refuse(self, start: int, characters: int, cause: str) -> NoReturn:
        """Names an overflow of the context if that is likely, since agents act on that error."""
        if self._context is not None:
            estimate = self._count_slice(start) * characters // _SLICE_CHARACTERS
            if estimate >= self._context:
                raise ContextOverflowError(estimate, self._context - 1, self._field)
        raise RequestError(f"prompt is too long: {cause}", self._field)

    def _count_slice(self, start: int) -> int:
        """A lower bound, because the slice's end may break a token into its bytes."""
        check_cancelled()
        tokens = self._tokenizer.encode(self._text[start : start + _SLICE_CHARACTERS])
        return max(len(tokens) - self._tokenizer.longest_token, 0)
