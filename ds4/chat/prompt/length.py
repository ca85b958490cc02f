"""Refuses a text that is far too long for the context, without tokenizing all of it."""

from ds4.chat.tokenizer import Tokenizer
from ds4.errors import ContextOverflowError

_SLICE = 1 << 16
_USUAL_CHARACTERS_PER_TOKEN = 8
"""Generous, so that a prompt that fits is seldom tokenized twice."""


def refuse_if_far_too_long(text: str, tokenizer: Tokenizer, context: int, field: str) -> None:
    """The error's count is an estimate. A text that passes may still not fit.

    Length alone proves nothing, since one token can spell hundreds of characters. So slices are
    counted, less the pieces of the token that each cut may break, up to twice the context.
    """
    if len(text) <= max(4 * _SLICE, _USUAL_CHARACTERS_PER_TOKEN * context):
        return
    tokens = 0
    for end in range(_SLICE, len(text), _SLICE):
        tokens += len(tokenizer.encode(text[end - _SLICE : end])) - tokenizer.longest_token
        if tokens > 2 * context:
            raise ContextOverflowError(tokens * len(text) // end, context - 1, field)
