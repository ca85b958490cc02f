"""One user, who holds conversations, edits them, hangs up and makes mistakes."""

import asyncio
import json
import random
from collections import Counter
from contextlib import suppress
from itertools import cycle, islice
from string import ascii_lowercase
from typing import Any

import httpx2

from ds4.chat.conversation import Message
from scripts.soak.apis import CHAT_APIS, TEXT_APIS, Api, Json, Reply
from scripts.soak.oracle import ARGUMENTS, SCRIPT, SPELLING, Oracle
from scripts.soak.server import CONTEXT, SoakError

_LONGEST_PROMPT_TOKENS = 700


class Client:
    def __init__(self, number: int, seed: int, oracle: Oracle, tally: Counter[str]) -> None:
        self._random = random.Random(f"{seed} {number}")
        self._apis = islice(cycle(CHAT_APIS), number, None)
        self._oracle, self._tally = oracle, tally
        self._begin()

    async def act(self, http: httpx2.AsyncClient) -> None:
        actions = (self.take_turn, self.complete_text, self._hang_up, self._make_mistake)
        await self._random.choices(actions, (7, 1, 1, 1))[0](http)

    async def take_turn(self, http: httpx2.AsyncClient) -> None:
        """The conversation moves on only after a whole reply, so a cut turn is tried again."""
        spelled, stream = self._random.random() < 0.6, self._random.random() < 0.5
        if self._messages[-1].role == "user":
            self._think = not spelled and self._random.random() < 0.7
        limit = self._random.randint(8, 40) if spelled else 40
        body = self._body(SPELLING if spelled else {}, limit, stream)
        response = await self._send_turn(http, body)
        prompt = self._oracle.prompt(self._messages, self._think)
        self._go_on(await self._judge(self._api, response, prompt, limit if spelled else None))

    async def complete_text(self, http: httpx2.AsyncClient) -> None:
        """Sends the conversation as raw text, which shares the chat's checkpoints."""
        api, limit = self._random.choice(TEXT_APIS), self._random.randint(8, 40)
        prompt = self._oracle.prompt(self._messages, think=False)
        body = api.write(prompt, SPELLING, limit) | {"stream": self._random.random() < 0.5}
        await self._judge(api, await http.post(api.path, json=body), prompt, limit)

    def _begin(self) -> None:
        self._api = next(self._apis)
        self._think = False
        self._messages = [Message("user", self._words())]
        self._stored_as = ""

    async def _send_turn(self, http: httpx2.AsyncClient, body: Json) -> httpx2.Response:
        """Half the time, refers to a stored history instead of sending it."""
        if self._stored_as and self._random.random() < 0.5:
            news = {"previous_response_id": self._stored_as, "input": body["input"][-1:]}
            response = await http.post(self._api.path, json=body | news)
            if response.status_code != 400 or "is unknown" not in response.text:
                self._tally["turns sent with previous_response_id"] += 1
                return response
            self._tally["stored responses lost to the restart or to eviction"] += 1
        return await http.post(self._api.path, json=body)

    async def _judge(
        self, api: Api[Any], response: httpx2.Response, prompt: str, letters: int | None
    ) -> Reply:
        """A right reply spells that many letters, or else follows the script."""
        try:
            reply = api.reply(response.raise_for_status().text)
        except (httpx2.HTTPStatusError, KeyError, ValueError):
            raise _fault("a failed reply", response) from None
        if letters:
            right = len(reply.text) == letters and await self._oracle.spells(prompt, reply.text)
        else:
            right = self._follows_script(reply)
        if not right or reply.prompt_tokens != self._oracle.count(prompt):
            raise _fault(f"a wrong answer to {prompt!r}: {reply}", response)
        form = "streamed" if json.loads(response.request.content)["stream"] else "whole"
        self._tally[f"right answers on {api.path}, {form}"] += 1
        self._tally["of those, equal to a cold run" if letters else "of those, as scripted"] += 1
        return reply

    def _follows_script(self, reply: Reply) -> bool:
        said = (reply.reasoning, reply.text, reply.call_name, reply.arguments)
        if self._messages[-1].role == "tool":
            return said == ("", SCRIPT.answer_text, "", "")
        thought = SCRIPT.thought_text if self._think else ""
        return said == (thought, "", "tide", json.dumps(ARGUMENTS, ensure_ascii=False))

    def _go_on(self, reply: Reply) -> None:
        self._messages.append(reply.message())
        self._stored_as = reply.stored_as
        if reply.call_name:
            self._messages.append(Message("tool", self._words(), tool_call_id=reply.call_id))
        elif (reply.prompt_tokens or 0) > _LONGEST_PROMPT_TOKENS:
            self._begin()
        else:
            if self._random.random() < 0.15:
                own = [at for at, message in enumerate(self._messages) if message.role == "user"]
                del self._messages[self._random.choice(own) :]
                self._stored_as = ""
                self._tally["edits of an earlier message"] += 1
            self._messages.append(Message("user", self._words()))

    async def _hang_up(self, http: httpx2.AsyncClient) -> None:
        """After a few lines of a stream, or at any moment of the wait for a whole reply."""
        stream = self._random.random() < 0.5
        body, lines = self._body(SPELLING, 200, stream), self._random.randint(1, 20)
        with suppress(TimeoutError):
            async with (
                asyncio.timeout(None if stream else self._random.uniform(0.01, 1)),
                http.stream("POST", self._api.path, json=body) as response,
            ):
                if response.status_code != 200:
                    await response.aread()
                    raise _fault("a failed reply", response)
                async for _ in response.aiter_lines():
                    if not (lines := lines - 1):
                        break
        self._tally["disconnects"] += 1

    async def _make_mistake(self, http: httpx2.AsyncClient) -> None:
        write, good = self._api.write, self._body({}, 8, self._random.random() < 0.5)
        mistakes = (
            json.dumps(good)[:-9],
            json.dumps(good | {"tools": 7}),
            json.dumps(good | {"think": "hard"}),
            json.dumps(write(self._messages, {"temperature": -1}, 8)),
            json.dumps(write(self._messages, {"logit_bias": {"999999": 1}}, 8)),
            json.dumps(write([Message("user", "x" * 2 * CONTEXT)], {}, 8)),
        )
        body = self._random.choice(mistakes)
        response = await http.post(self._api.path, content=body)
        if response.status_code != 400 or not response.json().get("error"):
            raise _fault("a bad request that was not refused", response)
        self._tally["bad requests refused"] += 1

    def _body(self, sampling: Json, limit: int, stream: bool) -> Json:
        body = self._api.write(self._messages, sampling, limit)
        return body | {"stream": stream, "think": self._think}

    def _words(self) -> str:
        letters = self._random.choices(ascii_lowercase + "     é€", k=self._random.randint(5, 80))
        return f"Say {''.join(letters)}."


def _fault(what: str, response: httpx2.Response) -> SoakError:
    return SoakError(
        f"{what}\nsent to {response.url.path}: {response.request.content.decode()}\n"
        f"got {response.status_code}: {response.text[-1500:]}"
    )
