"""Requests that ask for much, each with a check of its answer.

The soak mixes them into its load, and `scripts.performance.stalls` times other clients beside them.
"""

import asyncio
import json
import random
from contextlib import suppress
from string import ascii_lowercase
from typing import Any

import httpx2

from scripts.soak.server import SoakError

_CHAT, _COMPLETIONS = "/v1/chat/completions", "/v1/completions"
_HELLO = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 4, "think": False}


async def large_bodies(http: httpx2.AsyncClient) -> None:
    """Sixteen of 28 MB at once, as an agent's history of screenshots. Some may be told to wait."""
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64," + "A" * 2_800_000}}
    history = [{"role": "user", "content": [image] * 10}, {"role": "assistant", "content": "🙂"}]
    body = _encoded(_HELLO | {"messages": [*history, {"role": "user", "content": "Hello"}]})
    responses = await asyncio.gather(*(http.post(_CHAT, content=body) for _ in range(16)))
    for response in responses:
        _expect(response, 200, 429)
    _expect(min(responses, key=lambda response: response.status_code), 200)


async def many_values(http: httpx2.AsyncClient) -> None:
    """Four bodies with nearly as many arrays and numbers as one may hold."""
    body = _encoded(_HELLO | {"extra": [[0.5, 0.5, 0.5]] * 490_000})
    for response in await asyncio.gather(*(http.post(_CHAT, content=body) for _ in range(4))):
        _expect(response, 200, 429)


async def space_floods(http: httpx2.AsyncClient) -> None:
    """Prompts of 16, 11 and 1.4 million spaces."""
    for size in (16_000_000, 11_000_000, 1_400_000):
        body = {"messages": [{"role": "user", "content": "Hello" + " " * size + "there"}]}
        _expect(await http.post(_CHAT, content=_encoded(body)), 400)


async def first_schema(http: httpx2.AsyncClient) -> None:
    _expect(await http.post(_CHAT, content=_with_schema(_optional_properties(3))), 200)


async def huge_schemas(http: httpx2.AsyncClient) -> None:
    """Six of 6,000 optional properties in one object, which is past the limit."""
    bodies = [_with_schema(_optional_properties(6000)) for _ in range(6)]
    for response in await asyncio.gather(*(http.post(_CHAT, content=body) for body in bodies)):
        _expect(response, 400)


async def abandoned_schemas(http: httpx2.AsyncClient) -> None:
    """Six of 6,000 optional properties within the limits, whose clients hang up."""
    schemas = (
        {"properties": {f"part{number}": _optional_properties(1000) for number in range(6)}}
        for _ in range(6)
    )
    bodies = [_with_schema(schema) for schema in schemas]
    with suppress(TimeoutError):
        async with asyncio.timeout(1):
            for response in await asyncio.gather(
                *(http.post(_CHAT, content=body) for body in bodies)
            ):
                _expect(response, 200)


async def long_logprobs(http: httpx2.AsyncClient, tokens: int) -> None:
    """One whole reply, with 20 alternatives for each token."""
    options = {"max_tokens": tokens, "ignore_eos": True, "logprobs": True, "top_logprobs": 20}
    response = _expect(await http.post(_CHAT, content=_encoded(_HELLO | options)), 200)
    entries = response.json()["choices"][0]["logprobs"]["content"]
    if len(entries) != tokens or any(len(entry["top_logprobs"]) != 20 for entry in entries):
        raise SoakError(f"a reply of {tokens} tokens lacks some log-probabilities")


async def many_choices(http: httpx2.AsyncClient, letters: int, tokens: int = 8) -> None:
    """128 choices of a prompt of that many letters, each of which is a token of a tiny model."""
    prompt = "".join(random.choices(ascii_lowercase, k=letters))
    body = {"prompt": prompt, "n": 128, "max_tokens": tokens, "ignore_eos": True}
    reply = _expect(await http.post(_COMPLETIONS, content=_encoded(body)), 200).json()
    if (len(reply["choices"]), reply["usage"]["completion_tokens"]) != (128, 128 * tokens):
        raise SoakError(f"128 choices of {tokens} tokens came to {reply['usage']}")


def _optional_properties(count: int) -> dict[str, Any]:
    """The names are new each time, or the server would have the grammar compiled already."""
    prefix = random.randrange(10**6)
    return {"properties": {f"p{prefix}_{number}": {"type": "string"} for number in range(count)}}


def _with_schema(schema: dict[str, Any]) -> bytes:
    form = {"type": "json_schema", "json_schema": {"name": "form", "schema": schema}}
    return _encoded(_HELLO | {"response_format": form})


def _encoded(body: dict[str, Any]) -> bytes:
    return json.dumps(body, ensure_ascii=False).encode()


def _expect(response: httpx2.Response, *statuses: int) -> httpx2.Response:
    if response.status_code not in statuses:
        raise SoakError(
            f"a large request to {response.url.path} got {response.status_code},"
            f" and not one of {statuses}: {response.text[:500]}"
        )
    return response
