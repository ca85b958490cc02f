"""Sends prompts to an OpenAI-compatible server, and times what comes back."""

import asyncio
import json
import time
from collections.abc import Sequence

import httpx2
from pydantic import ValidationError

from ds4.bench.client.endpoint import Endpoint
from ds4.bench.client.exchange import Failure, Prompt, TimedReply
from ds4.bench.client.stream import Chunk, Stream, Usage, error_text


class Client:
    def __init__(self, endpoint: Endpoint, deadline: float, model: str | None = None) -> None:
        self.endpoint = endpoint
        self.model = model
        self.extensions = True
        """Whether to send fields that OpenAI's API lacks."""
        self.recounted = False
        """Whether a stream came without usage."""
        self.deadline = deadline
        self._loop = asyncio.Runner()
        self._http = httpx2.AsyncClient(
            base_url=endpoint.root,
            headers=endpoint.headers,
            timeout=None,
            trust_env=not endpoint.is_local,
            # llama-server closes a connection after a stream without saying so, which would fail
            # the next request.
            limits=httpx2.Limits(max_keepalive_connections=0),
        )

    def close(self) -> None:
        self._loop.run(self._http.aclose())
        self._loop.close()

    def send(self, prompts: Sequence[Prompt]) -> list[TimedReply | Failure]:
        """Sends all at the same moment, and waits for all."""
        return self._loop.run(self._send(prompts))

    async def _send(self, prompts: Sequence[Prompt]) -> list[TimedReply | Failure]:
        streams = await asyncio.gather(*map(self._stream, prompts))
        return [await self._outcome(*pair) for pair in zip(prompts, streams, strict=True)]

    async def _outcome(self, prompt: Prompt, stream: Stream | Failure) -> TimedReply | Failure:
        if isinstance(stream, Failure):
            return stream
        usage = stream.usage or await self._recount(prompt, stream)
        return usage if isinstance(usage, Failure) else stream.reply(usage)

    async def _stream(self, prompt: Prompt) -> Stream | Failure:
        sent_at = time.perf_counter()
        lines = await self._post(prompt, stream=True, stream_options={"include_usage": True})
        if isinstance(lines, Failure):
            return lines
        try:
            stream = Stream(sent_at, lines, time.perf_counter())
        except ValueError as error:
            return _unparsed(error, lines)
        if stream.error or not stream.complete:
            return Failure("broken", stream.error or "the stream ended before the reply did")
        return stream

    async def _recount(self, prompt: Prompt, stream: Stream) -> Usage | Failure:
        """Gets the token counts that a stream lacked, by sending its request again unstreamed."""
        self.recounted = True
        lines = await self._post(prompt)
        if isinstance(lines, Failure):
            return lines
        try:
            whole = Chunk.model_validate_json(_joined(lines))
        except ValueError as error:
            return _unparsed(error, lines)
        if whole.usage is None:
            return Failure("unparsed", "the reply has no usage", _joined(lines))
        if not stream.matches(whole):
            return Failure("broken", "the stream had no usage, and its unstreamed repeat differed")
        # What the repeat found in the cache says nothing about the timed request.
        return whole.usage.model_copy(update={"prompt_tokens_details": None})

    async def _post(self, prompt: Prompt, **fields: object) -> list[tuple[float, str]] | Failure:
        route = "v1/chat/completions" if prompt.is_chat else "v1/completions"
        lines, pending = [], b""
        try:
            async with (
                asyncio.timeout(self.deadline),
                self._http.stream("POST", route, json=self._body(prompt) | fields) as response,
            ):
                # Split as bytes: text is also split at U+2028 and others, which JSON may hold raw.
                async for data in response.aiter_bytes():
                    now = time.perf_counter()
                    *whole, pending = (pending + data).split(b"\n")
                    lines += [(now, line.decode(errors="replace").rstrip("\r")) for line in whole]
        except TimeoutError:
            return Failure("deadline", f"no complete reply within {self.deadline:g} s")
        except httpx2.HTTPError as error:
            return Failure("broken", str(error) or type(error).__name__)
        lines.append((time.perf_counter(), pending.decode(errors="replace")))
        if response.is_success:
            return lines
        message = f"HTTP {response.status_code}: {_complaint(_joined(lines))}"
        return Failure("refused" if response.is_client_error else "broken", message)

    def _body(self, prompt: Prompt) -> dict[str, object]:
        body: dict[str, object] = {
            "messages" if prompt.is_chat else "prompt": prompt.content,
            "max_tokens": prompt.max_tokens,
            "temperature": 0,
        }
        if self.model is not None:
            body["model"] = self.model
        if prompt.tools:
            body["tools"] = prompt.tools
        if self.extensions and prompt.ignore_eos:
            body["ignore_eos"] = True
        if self.extensions and prompt.is_chat:
            body["think"] = prompt.think
            body["chat_template_kwargs"] = {"enable_thinking": prompt.think}
            if prompt.thinking_budget is not None:
                body["thinking_budget"] = prompt.thinking_budget
        return {**body, **prompt.fields}


def _joined(lines: list[tuple[float, str]]) -> str:
    return "\n".join(line for _, line in lines)


def _unparsed(error: ValueError, lines: list[tuple[float, str]]) -> Failure:
    message = str(error)
    if isinstance(error, ValidationError):
        fault = error.errors()[0]
        message = f"{'.'.join(map(str, fault['loc'])) or 'chunk'}: {fault['msg']}"
    return Failure("unparsed", message, _joined(lines))


def _complaint(body: str) -> str:
    try:
        return error_text(json.loads(body)["error"])
    except (ValueError, KeyError, TypeError):
        return body.strip()
