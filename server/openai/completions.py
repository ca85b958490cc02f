"""/v1/completions: raw text or token ids, with no chat template."""

import asyncio
from collections.abc import Mapping, Sequence
from typing import Annotated, ClassVar, Self

from pydantic import BeforeValidator, model_validator
from starlette.requests import Request
from starlette.responses import Response

from ds4.chat.output.deltas import Delta, Text
from ds4.server.common.figures import logprob
from ds4.server.common.sampling import Alternatives
from ds4.server.common.shapes import Limit, Many, expecting, refuse
from ds4.server.gateway import Gateway
from ds4.server.http.body import invalid, read_body
from ds4.server.http.limits import MAX_CHOICES
from ds4.server.http.wire import Json
from ds4.server.openai.choices import ChoicesBody, ChoicesEncoder
from ds4.service.events import Candidate, Finished, Scored
from ds4.service.requests import CompletionRequest
from ds4.service.service import Service

Prompt = str | Many[int]
_EXPECTED = expecting("a string, a list of token ids, or a list of either")


async def completions(gateway: Gateway, request: Request) -> Response:
    _, body = await read_body(request, CompletionBody.read)
    prompts = body.prompt
    echoes = [""] * len(prompts)
    if body.echo:
        echoes = [await asyncio.to_thread(_spell, gateway.service, prompt) for prompt in prompts]
    generation = body.build_generation(body.max_tokens, body.stop, body.logprobs, body.n)
    encoder = CompletionEncoder(gateway.service.info.name, body, echoes)
    requests = [CompletionRequest(prompt, generation) for prompt in prompts]
    return gateway.respond(encoder, *requests, stream=body.stream)


def _spell(service: Service, prompt: Prompt) -> str:
    if isinstance(prompt, str):
        return prompt
    # This runs before the service has checked the ids.
    if not all(0 <= token < service.info.vocabulary for token in prompt):
        raise invalid("prompt", f"token ids must be from 0 to {service.info.vocabulary - 1}")
    return service.decode(prompt)


def _as_list(prompt: object) -> object:
    several = isinstance(prompt, list) and prompt and not isinstance(prompt[0], int)
    return prompt if several else [prompt]


class CompletionBody(ChoicesBody):
    unsupported: ClassVar[Mapping[str, Sequence[object]]] = {
        **ChoicesBody.unsupported,
        "response_format": ({"type": "text"},),
        "suffix": ("",),
    }

    prompt: Annotated[Many[Prompt], _EXPECTED, BeforeValidator(_as_list)]
    echo: bool = False
    logprobs: Alternatives | None = None
    best_of: Limit | None = None

    @model_validator(mode="after")
    def _can_be_honoured(self) -> Self:
        if self.best_of not in (None, 1, self.n):
            raise refuse("best_of", "not supported by this server")
        if self.echo and self.logprobs is not None:
            raise refuse("logprobs", "not available for the prompt, so not together with echo")
        if len(self.prompt) * self.n > MAX_CHOICES:
            raise refuse("prompt", f"prompts times n must be at most {MAX_CHOICES}")
        return self


class CompletionEncoder(ChoicesEncoder):
    id_prefix = "cmpl-"
    whole_object = chunk_object = "text_completion"

    def __init__(self, model: str, body: CompletionBody, echoes: list[str]) -> None:
        super().__init__(model, body)
        self._echoes = [echo for echo in echoes for _ in range(body.n)]
        self._offsets = [0] * len(self._echoes)

    def opening(self, choice: int) -> Json | None:
        return {"text": self._echoes[choice]} if self._echoes[choice] else None

    def piece(self, delta: Delta | None) -> Json:
        return {"text": delta.text if isinstance(delta, Text) else ""}

    def content(self, finished: Finished) -> Json:
        return {"text": self._echoes[finished.choice] + finished.message.content}

    def logprobs(self, choice: int, scores: list[Scored]) -> Json:
        offsets = []
        for scored in scores:
            offsets.append(self._offsets[choice])
            # Every byte but a UTF-8 continuation starts a character.
            self._offsets[choice] += sum(byte & 0xC0 != 0x80 for byte in scored.token.data)
        return {
            "tokens": [_name(scored.token) for scored in scores],
            "token_logprobs": [logprob(scored.token) for scored in scores],
            "top_logprobs": [{_name(top): logprob(top) for top in s.top} for s in scores],
            "text_offset": offsets,
        }


def _name(candidate: Candidate) -> str:
    """Parts of characters are spelled out, or they would collide as keys."""
    try:
        return candidate.data.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in candidate.data)
