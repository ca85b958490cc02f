"""Reads the lines of an OpenAI-style response as they arrive."""

import contextlib
import json

from pydantic import AliasChoices, BaseModel, Field, JsonValue, NonNegativeInt

from ds4.bench.client.exchange import Call, TimedReply


class _PromptDetails(BaseModel):
    cached_tokens: NonNegativeInt | None = None


class Usage(BaseModel):
    prompt_tokens: NonNegativeInt
    completion_tokens: NonNegativeInt
    prompt_tokens_details: _PromptDetails | None = None


class _Timings(BaseModel):
    """llama-server's extension, and ds4's addition to it."""

    cache_n: NonNegativeInt | None = None
    draft_n_accepted: NonNegativeInt | None = None
    draft_n_pooled: NonNegativeInt | None = None


class _Function(BaseModel):
    name: str | None = None
    arguments: str | None = None


class _CallPiece(BaseModel):
    index: int = 0
    id: str | None = None
    function: _Function = _Function()


class _Delta(BaseModel):
    tool_calls: list[_CallPiece] | None = None
    content: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None


class _Choice(BaseModel):
    text: str | None = None
    delta: _Delta | None = Field(None, validation_alias=AliasChoices("delta", "message"))
    finish_reason: str | None = None

    @property
    def answer(self) -> str:
        return self.text or (self.delta and self.delta.content) or ""

    @property
    def reasoning(self) -> str:
        return (self.delta and (self.delta.reasoning_content or self.delta.reasoning)) or ""

    @property
    def call_pieces(self) -> list[_CallPiece]:
        return (self.delta and self.delta.tool_calls) or []


class Chunk(BaseModel):
    choices: list[_Choice] | None = None
    usage: Usage | None = None
    timings: _Timings | None = None
    model: str | None = None
    system_fingerprint: str | None = None
    error: JsonValue = None


def error_text(error: JsonValue) -> str:
    if isinstance(error, dict) and "message" in error:
        return str(error["message"])
    return str(error)


def _calls(pieces: list[_CallPiece]) -> tuple[Call, ...]:
    """The complete calls. One that the token limit cut is left out, as no agent could run it."""
    calls = []
    for index in dict.fromkeys(piece.index for piece in pieces):
        own = [piece for piece in pieces if piece.index == index]
        call = Call(
            next((piece.id for piece in own if piece.id), f"call{index:05}"),
            "".join(piece.function.name or "" for piece in own),
            "".join(piece.function.arguments or "" for piece in own),
        )
        with contextlib.suppress(ValueError):
            if isinstance(json.loads(call.arguments), dict):
                calls.append(call)
    return tuple(calls)


class Stream:
    """Lines are only stamped while they arrive, and parsed later: the server may need the CPU."""

    def __init__(self, sent_at: float, lines: list[tuple[float, str]], ended_at: float) -> None:
        """Raises ValueError for a response that is no stream of chunks."""
        self._sent_at, self._ended_at = sent_at, ended_at
        events = [(at, line[5:].strip()) for at, line in lines if line.startswith("data:")]
        if not events and any(line and not line.startswith(":") for _, line in lines):
            raise ValueError("the response is not an event stream")
        self._done = any(data == "[DONE]" for _, data in events)
        self._chunks = [
            (at, Chunk.model_validate_json(data))
            for at, data in events
            if data not in ("", "[DONE]")
        ]
        chunks = [chunk for _, chunk in reversed(self._chunks)]
        self.usage = next((chunk.usage for chunk in chunks if chunk.usage), None)
        self.error = next((error_text(chunk.error) for chunk in chunks if chunk.error), None)
        self._timings = next((chunk.timings for chunk in chunks if chunk.timings), _Timings())
        self._choices = [(at, c) for at, chunk in self._chunks for c in chunk.choices or ()]
        self._answer = "".join(choice.answer for _, choice in self._choices)
        self.finish_reason = next(
            (choice.finish_reason for _, choice in self._choices if choice.finish_reason), None
        )
        if self._done and not self._choices and not self.error:
            raise ValueError("no chunk of the stream has choices")

    @property
    def complete(self) -> bool:
        return self._done or self.finish_reason is not None

    def matches(self, whole: Chunk) -> bool:
        """Whether an unstreamed reply to the same request must have as many tokens."""
        if not whole.choices:
            return False
        both_cut = self.finish_reason == whole.choices[0].finish_reason == "length"
        return both_cut or whole.choices[0].answer.strip() == self._answer.strip()

    def reply(self, usage: Usage) -> TimedReply:
        said = [(at, c) for at, c in self._choices if c.answer or c.reasoning or c.call_pieces]
        moments = [at for at, _ in said]
        details = usage.prompt_tokens_details or _PromptDetails()
        cached = self._timings.cache_n if details.cached_tokens is None else details.cached_tokens
        opening = self._chunks[0][1]
        return TimedReply(
            sent_at=self._sent_at,
            first_at=min(moments, default=self._ended_at),
            last_at=max(moments, default=self._ended_at),
            ended_at=self._ended_at,
            chunks=len(moments),
            answer=self._answer,
            reasoning="".join(choice.reasoning for _, choice in self._choices),
            finish_reason=self.finish_reason,
            prompt_tokens=usage.prompt_tokens,
            completion_tokens=usage.completion_tokens,
            cached_tokens=cached,
            drafted_tokens=self._timings.draft_n_accepted,
            pooled_tokens=self._timings.draft_n_pooled,
            calls=_calls([piece for _, choice in said for piece in choice.call_pieces]),
            opens_with_whole_call=bool(said and _calls(said[0][1].call_pieces)),
            model=opening.model,
            fingerprint=opening.system_fingerprint,
        )
