"""Continues a conversation that the client holds as tokens, as Ollama's `context` is."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate

from ds4.chat.conversation import Chat, Message
from ds4.chat.format import ChatFormat
from ds4.chat.prompt.plan import Prompt
from ds4.errors import RequestError

_LAST_REPLY = "TheContextEndsHere"


def prompt_after(chats: ChatFormat, context: Sequence[int], chat: Chat) -> Prompt:
    """`context`, which ends with a reply's last token, and then the messages of `chat`.

    The chat is rendered behind a stand-in exchange, which `context` then replaces. So the template
    closes the last reply in its own way, and does not write its preamble a second time.
    """
    if not context:
        return replace(chats.prompt(chat), chat=None)
    if chats.images and chats.images.placeholder_id in context:
        problem = "context stands for an image, but cannot hold it: continue with /api/chat"
        raise RequestError(problem, "context")
    earlier = chats.token_prompt(context, "context").text
    # Clients send their system message again with every turn.
    new = [each for each in chat.messages if each.role != "system" or each.content not in earlier]
    stand_ins = (Message("user", "."), Message("assistant", _LAST_REPLY))
    whole = chats.prompt(replace(chat, messages=(*stand_ins, *new)))
    pieces = [chats.token_bytes(token) for token in whole.tokens]
    head, found, _ = b"".join(pieces).partition(_LAST_REPLY.encode())
    if not found:
        raise RequestError("the model's chat template cannot continue a context", "context")
    cut, ends = len(head) + len(found), accumulate(map(len, pieces))
    kept = [token for token, end in zip(whole.tokens, ends, strict=True) if end > cut]
    tokens = [*context, *kept]
    shift = len(tokens) - len(whole.tokens)
    images = tuple(replace(rows, start=rows.start + shift) for rows in whole.images)
    return Prompt(tokens, partial(chats.decode, tokens), plan=whole.plan, images=images)
