"""What chat completions and completions share: their options, chunks and usage."""

import time
from abc import abstractmethod
from collections.abc import Iterator
from typing import Annotated, ClassVar

from pydantic import AliasChoices, Field

from ds4.chat.output.deltas import Delta
from ds4.server.common.encoder import Encoder
from ds4.server.common.figures import timings, timings_so_far
from ds4.server.common.sampling import SamplingFields
from ds4.server.common.shapes import Limit, MaxTokens, Shape, Stops
from ds4.server.http.limits import MAX_CHOICES
from ds4.server.http.wire import Frame, Json, JsonArray, new_id
from ds4.service.events import (
    BeforeFirstToken,
    Event,
    Finished,
    Output,
    Progress,
    PromptScored,
    Scored,
    Started,
)


class StreamOptions(Shape):
    include_usage: bool = False


class ChoicesBody(SamplingFields):
    unsupported: ClassVar = {
        **SamplingFields.unsupported,
        "grammar": ("",),
        "guided_choice": (),
        "guided_grammar": (),
        "guided_json": (),
        "guided_regex": (),
        "json_schema": (),
        "prompt_logprobs": (),
        "stop_token_ids": ([],),
        "structured_outputs": (),
    }

    model: str = ""
    max_tokens: MaxTokens = Field(
        default=None,
        validation_alias=AliasChoices("max_completion_tokens", "max_tokens", "n_predict"),
    )
    n: Annotated[Limit, Field(le=MAX_CHOICES)] = 1
    stop: Stops = Field(default_factory=list)
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    return_progress: bool = False
    timings_per_token: bool = False


class ChoicesEncoder(Encoder):
    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]
    progress_piece: ClassVar[Json]
    """What a choice holds in a chunk that only reports progress."""

    def __init__(self, model: str, body: ChoicesBody) -> None:
        self.id = new_id(self.id_prefix)
        self._head = {
            "id": self.id,
            "object": self.chunk_object,
            "created": int(time.time()),
            "model": model,
        }
        self._n = body.n
        self._include_usage = body.stream_options.include_usage
        self._opened: set[int] = set()
        self._stream = body.stream
        self._reports_progress = body.stream and body.return_progress
        self._times_each_chunk = body.timings_per_token
        self._starts: dict[int, tuple[Started, float]] = {}
        self._unsent_logprobs: dict[int, dict[str, JsonArray]] = {}
        self._logprobs: dict[int, dict[str, JsonArray]] = {}
        self._finished: dict[int, Finished] = {}

    @abstractmethod
    def opening(self, choice: int) -> Json | None:
        """What a choice's first chunk holds, if it needs one before its output."""

    @abstractmethod
    def piece(self, delta: Delta | None) -> Json:
        """What a chunk holds for this delta, or for none."""

    @abstractmethod
    def content(self, finished: Finished) -> Json:
        """What a whole choice holds."""

    @abstractmethod
    def logprob_entries(self, choice: int, scored: Scored) -> Json:
        """What one token adds to each list of a choice's `logprobs`."""

    def take_logprobs(self, choice: int) -> dict[str, JsonArray] | None:
        """The lists for the tokens since the choice's last chunk, if there are any."""
        return self._unsent_logprobs.pop(choice, None)

    def add(self, event: Event) -> Iterator[Frame]:
        choice = event.choice
        if choice not in self._opened and not isinstance(event, BeforeFirstToken):
            self._opened.add(choice)
            if opening := self.opening(choice):
                yield self._chunk(choice, opening)
        match event:
            case Output() if self._times_each_chunk:
                chunk = self._chunk(choice, self.piece(event.delta))
                yield {**chunk, "timings": timings_so_far(event)}
            case Output():
                yield self._chunk(choice, self.piece(event.delta))
            case Started() | Progress() if self._reports_progress:
                yield self._progress(event)
            case Scored():
                self._add_score(choice, event)
            case PromptScored():
                for scored in event.scores:
                    self._add_score(choice, scored)
            case Finished():
                self._finished[choice] = event
                chunk = self._chunk(choice, self.piece(None), event.reason)
                yield {**chunk, "timings": timings(event)}

    def end(self) -> Iterator[Frame]:
        if self._include_usage:
            yield {**self._head, "choices": [], **self._totals()}
        yield "data: [DONE]\n\n"

    def whole(self) -> Json:
        choices = [
            {
                "index": index,
                **self.content(finished),
                "logprobs": self._logprobs.get(index),
                "finish_reason": finished.reason,
            }
            for index, finished in sorted(self._finished.items())
        ]
        return {**self._head, "object": self.whole_object, "choices": choices, **self._totals()}

    def _add_score(self, choice: int, scored: Scored) -> None:
        unsent = self._unsent_logprobs.setdefault(choice, {})
        for key, entry in self.logprob_entries(choice, scored).items():
            unsent.setdefault(key, JsonArray()).append(entry)

    def _progress(self, event: Started | Progress) -> Json:
        """In llama-server's form, where `processed` includes the cached tokens."""
        if isinstance(event, Started):
            self._starts[event.choice] = event, time.monotonic()
        start, started_at = self._starts[event.choice]
        done = event.computed_tokens if isinstance(event, Progress) else start.cached_tokens
        entry = {"index": event.choice, **self.progress_piece, "finish_reason": None}
        progress = {
            "total": start.prompt_tokens,
            "cache": start.cached_tokens,
            "processed": done,
            "time_ms": round(1000 * (time.monotonic() - started_at)),
        }
        return {**self._head, "choices": [entry], "prompt_progress": progress}

    def _chunk(self, choice: int, piece: Json, reason: str | None = None) -> Json:
        logprobs = self.take_logprobs(choice)
        if logprobs and not self._stream:
            joined = self._logprobs.setdefault(choice, {})
            for key, values in logprobs.items():
                joined.setdefault(key, JsonArray()).extend(values)
        entry = {"index": choice, **piece, "logprobs": logprobs, "finish_reason": reason}
        return {**self._head, "choices": [entry]}

    def _totals(self) -> Json:
        usages = [finished.usage for _, finished in sorted(self._finished.items())]
        prompts = usages[:: self._n]  # A prompt counts once, however many choices it has.
        prompt_tokens = sum(usage.prompt_tokens for usage in prompts)
        completion_tokens = sum(usage.completion_tokens for usage in usages)
        drafts = [finished.drafts for finished in self._finished.values()]
        accepted = sum(each.predicted_accepted for each in drafts)
        usage = {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": completion_tokens,
            "total_tokens": prompt_tokens + completion_tokens,
            "prompt_tokens_details": {"cached_tokens": sum(u.cached_tokens for u in prompts)},
            "completion_tokens_details": {
                "reasoning_tokens": sum(usage.reasoning_tokens for usage in usages),
                "accepted_prediction_tokens": accepted,
                "rejected_prediction_tokens": sum(each.predicted for each in drafts) - accepted,
            },
        }
        return {"usage": usage, "timings": timings(self._finished[0])}
