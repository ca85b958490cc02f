"""Chats that end before the server does, and must be found on its disk afterwards."""

import random
from string import ascii_lowercase

import httpx2

from ds4.chat.conversation import Message
from scripts.soak.apis import CHAT_APIS
from scripts.soak.oracle import SPELLING, Oracle
from scripts.soak.server import SoakError

_CHATS, _MESSAGE_LETTERS, _REPLY_LETTERS = 3, 200, 16
_REPLY_OPENING_TOKENS = 20
"""The end of a prompt, which the template writes differently once the reply is history."""


class SavedChats:
    def __init__(self, oracle: Oracle, seed: str) -> None:
        letters = random.Random(seed).choices
        self._oracle = oracle
        self._chats = [
            [Message("user", "".join(letters(ascii_lowercase, k=_MESSAGE_LETTERS)))]
            for _ in range(_CHATS)
        ]

    async def begin(self, http: httpx2.AsyncClient) -> None:
        for chat in self._chats:
            await self._take_turn(http, chat)

    async def resume(self, http: httpx2.AsyncClient, event: str) -> int:
        """Returns the number of chats. Raises SoakError if one was not cached after `event`."""
        for chat in self._chats:
            first = self._oracle.count(self._oracle.prompt(chat[:1], think=False))
            if (cached := await self._take_turn(http, chat)) < first - _REPLY_OPENING_TOKENS:
                raise SoakError(
                    f"a chat was lost to {event}: {cached} of {first} tokens are cached"
                )
        return len(self._chats)

    async def _take_turn(self, http: httpx2.AsyncClient, chat: list[Message]) -> int:
        """Adds the reply and the user's next message to `chat`. Returns the cached tokens."""
        api = CHAT_APIS[0]
        body = api.write(chat, SPELLING, _REPLY_LETTERS) | {"think": False}
        response = await http.post(api.path, json=body)
        reply = api.reply(response.text) if response.is_success else None
        prompt = self._oracle.prompt(chat, think=False)
        if reply is None or not await self._oracle.spells(prompt, reply.text):
            raise SoakError(f"a wrong answer to {prompt!r}: {response.text}")
        chat += [reply.message(), Message("user", "Go on.")]
        return int(response.json()["usage"]["prompt_tokens_details"]["cached_tokens"])
