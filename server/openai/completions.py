"""/v1/completions: raw text or token ids, with no chat template."""

import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import accumulate
from typing import Annotated, ClassVar, Self

from pydantic import BeforeValidator, model_validator
from starlette.responses import Response

from ds4.chat.conversation import Infill
from ds4.chat.output.deltas import Delta, Text
from ds4.server.common.figures import logprob
from ds4.server.common.sampling import Alternatives
from ds4.server.common.shapes import Limit, Many, expecting, refuse
from ds4.server.gateway import Gateway
from ds4.server.http.limits import MAX_CHOICES
from ds4.server.http.wire import Json, JsonArray
from ds4.server.openai.choices import ChoicesBody, ChoicesEncoder
from ds4.service.events import Candidate, Finished, Scored
from ds4.service.requests import CompletionRequest
from ds4.service.service import Service

Prompt = str | Many[int]
_EXPECTED = expecting("a string, a list of token ids, or a list of either")


def completions(gateway: Gateway, raw: Json) -> Response:
    body = CompletionBody.read(raw)
    target = gateway.target(raw)
    encoder = CompletionEncoder(target.name, body)
    return gateway.respond(target, encoder, *body.requests(), stream=body.stream)


def _as_list(prompt: object) -> object:
    several = isinstance(prompt, list) and prompt and not isinstance(prompt[0], int)
    return prompt if several else [prompt]


class CompletionBody(ChoicesBody):
    unsupported: ClassVar = {
        **ChoicesBody.unsupported,
        "response_format": ({"type": "text"},),
    }

    prompt: Annotated[Many[Prompt], _EXPECTED, BeforeValidator(_as_list)]
    suffix: str = ""
    echo: bool = False
    logprobs: Alternatives | None = None
    best_of: Limit | None = None

    @model_validator(mode="after")
    def _can_be_honoured(self) -> Self:
        if self.best_of not in (None, 1, self.n):
            raise refuse("best_of", "not supported by this server")
        if self.suffix and (self.echo or not all(isinstance(each, str) for each in self.prompt)):
            raise refuse("suffix", "needs a prompt that is text, and cannot go with echo")
        if len(self.prompt) * self.n > MAX_CHOICES:
            raise refuse("prompt", f"prompts times n must be at most {MAX_CHOICES}")
        return self

    def requests(self) -> Iterator[CompletionRequest]:
        generation = self.build_generation(self.max_tokens, self.stop, self.logprobs, self.n)
        generation = replace(generation, scores_prompt=self.echo and self.logprobs is not None)
        group = object()
        for prompt in self.prompt:
            gap = Infill(prompt, self.suffix) if self.suffix and isinstance(prompt, str) else None
            yield CompletionRequest(gap or prompt, generation, group)


class CompletionEncoder(ChoicesEncoder):
    id_prefix = "cmpl-"
    whole_object = chunk_object = "text_completion"
    progress_piece: ClassVar[Json] = {"text": "", "logprobs": None}

    def __init__(self, model: str, body: CompletionBody) -> None:
        super().__init__(model, body)
        self._echoed = body.prompt if body.echo else [""] * len(body.prompt)
        self._offsets: dict[int, int] = {}
        self._unsent_lengths: dict[int, list[int]] = {}

    def prepare(self, service: Service) -> None:
        # Ids past the context are left unspelled, since such a prompt is about to be refused.
        chats, most = service.chat_format, service.info.context
        texts = (
            p if isinstance(p, str) else chats.token_prompt(p[:most]).text for p in self._echoed
        )
        self._echoes = [text for text in texts for _ in range(self._n)]

    def opening(self, choice: int) -> Json | None:
        return {"text": self._echoes[choice]} if self._echoes[choice] else None

    def piece(self, delta: Delta | None) -> Json:
        return {"text": delta.text if isinstance(delta, Text) else ""}

    def content(self, finished: Finished) -> Json:
        return {"text": self._echoes[finished.choice] + finished.message.content}

    def logprob_entries(self, choice: int, scored: Scored) -> Json:
        # Every byte but a UTF-8 continuation starts a character.
        characters = sum(byte & 0xC0 != 0x80 for byte in scored.token.data)
        self._unsent_lengths.setdefault(choice, []).append(characters)
        known = not math.isnan(scored.token.logprob)
        return {
            "tokens": _name(scored.token),
            "token_logprobs": logprob(scored.token) if known else None,
            "top_logprobs": _alternatives(scored) if known else None,
        }

    def take_logprobs(self, choice: int) -> dict[str, JsonArray] | None:
        if (logprobs := super().take_logprobs(choice)) is None:
            return None
        # An echo's scores come first and together. They may begin with a BOS that its text lacks.
        echo, lengths = self._echoes[choice], self._unsent_lengths.pop(choice)
        start = self._offsets.get(choice, len(echo) - sum(lengths) if echo else 0)
        *offsets, self._offsets[choice] = accumulate(lengths, initial=start)
        return logprobs | {"text_offset": JsonArray(max(offset, 0) for offset in offsets)}


def _alternatives(scored: Scored) -> dict[str, float]:
    """Of two tokens with one spelling, the likelier is kept."""
    best: dict[str, float] = {}
    for top in scored.top:
        best.setdefault(_name(top), logprob(top))
    return best


def _name(candidate: Candidate) -> str:
    """Parts of characters are spelled out, or they would collide as keys."""
    try:
        return candidate.data.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in candidate.data)
