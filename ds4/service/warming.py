"""Warm requests, which compute a prompt while its user is still typing it."""

from contextlib import suppress
from dataclasses import replace

from ds4.chat.format import ChatFormat
from ds4.chat.prompt.plan import Prompt
from ds4.engine.request import Request
from ds4.errors import RequestError
from ds4.tokens import as_tokens, common_prefix

_UNFINISHED_TOKENS = 2
"""The last word typed may get other tokens once it is whole."""
_CORRECTED_TOKENS = 16
"""The user may take back this much at no cost."""


def as_warm(request: Request, prompt: Prompt, chats: ChatFormat) -> Request:
    """The request at background priority, with marks where more typing will leave its prompt."""
    end = _end_of_typing(prompt, chats)
    kept = max(end - _CORRECTED_TOKENS, 0)
    marks = sorted({*request.marks, kept, max(end - _UNFINISHED_TOKENS, 0)} - {0})
    return replace(request, warm_tokens=kept, marks=marks)


def _end_of_typing(prompt: Prompt, chats: ChatFormat) -> int:
    """How many of the prompt's tokens come before the template's text after the last message."""
    if (chat := prompt.chat) and chat.messages:
        *earlier, last = chat.messages
        # Images that follow the text move along as it grows.
        end = len(last.content) or -1
        images = tuple((at + 2 * (at == end), image) for at, image in last.images)
        typed = replace(last, content=last.content + " x", images=images)
        longer = replace(chat, messages=(*earlier, typed))
        with suppress(RequestError):
            return common_prefix(as_tokens(prompt.tokens), as_tokens(chats.prompt(longer).tokens))
    return len(prompt.tokens)
