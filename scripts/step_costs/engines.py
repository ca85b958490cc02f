"""Runs steady decode steps through each engine, and reads the meter between them."""

import copy
from collections import Counter
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

import mlx.core as mx
import pytest
from mlx_lm.generate import BatchGenerator, generate_step
from mlx_lm.models.cache import make_prompt_cache
from mlx_lm.sample_utils import Sampler, make_logits_processors, make_sampler
from mlx_lm.utils import load_model

from scripts.step_costs.meter import Meter, Mode
from tests.support.drafts import Oracle, open_gate
from tests.support.driving import Driver, Reply, text

TOP_K, TOP_P = 20, 0.95
DRAFT_TOKENS = 8
_ROUND_TOKENS = 4
"""What verifying a draft gives: three of its tokens, and the model's own next one."""

_SETTLING_TOKENS = 4
_STEPS = {Mode.COUNT: 3, Mode.TIME: 24}

Readings = list[Counter[str]]


@dataclass(frozen=True)
class Load:
    streams: int
    context_tokens: int
    presence_penalty: float = 0.0

    def prompts(self) -> list[list[int]]:
        """They differ in their last token only, so that a long context is computed once."""
        return [[*text(self.context_tokens - 1), stream + 1] for stream in range(self.streams)]


class MlxLm:
    """mlx-lm's own generators.

    `as_server` gives BatchGenerator a sampler for each request, as mlx_lm.server does. Otherwise
    it takes mlx-lm's cheapest way: generate_step for one stream, and one sampler for a batch.
    """

    def __init__(self, folder: Path, meter: Meter, as_server: bool) -> None:
        self._as_server = as_server
        self._model, _ = load_model(folder)
        self._meter = meter
        self._caches: dict[int, list] = {}

    def run(self, load: Load, mode: Mode) -> Readings:
        with self._meter.running(Mode.TIME):
            if load.context_tokens not in self._caches:
                cache = self._caches[load.context_tokens] = make_prompt_cache(self._model)
                self._model(mx.array([load.prompts()[0][:-1]]), cache=cache)
                mx.eval([layer.state for layer in cache])
        with self._meter.running(mode), closing(self._steps(load)) as steps:
            count = _SETTLING_TOKENS + _STEPS[mode] + 1
            readings = [self._meter.reading() for _ in zip(range(count), steps, strict=False)]
        return readings[_SETTLING_TOKENS:]

    def _steps(self, load: Load) -> Iterator[object]:
        cache, shared = self._caches[load.context_tokens], _sampler()
        processors = make_logits_processors(presence_penalty=load.presence_penalty)
        if load.streams == 1 and not self._as_server:
            yield from generate_step(
                mx.array(load.prompts()[0][-1:]),
                self._model,
                sampler=shared,
                logits_processors=processors,
                prompt_cache=copy.deepcopy(cache),
            )
            return
        with closing(BatchGenerator(self._model, prefill_batch_size=load.streams)) as generator:
            for prompt in load.prompts():
                generator.insert(
                    [prompt[-1:]],
                    caches=[copy.deepcopy(cache)],
                    samplers=[_sampler() if self._as_server else shared],
                    logits_processors=[processors],
                )
            while True:
                yield generator.next_generated()


def _sampler() -> Sampler:
    return make_sampler(1.0, top_p=TOP_P, top_k=TOP_K)


class Ds4:
    """The whole engine on its own thread, with a Mac's settings."""

    def __init__(self, driver: Driver, meter: Meter, oracle: Oracle | None) -> None:
        self._driver, self._meter, self._oracle = driver, meter, oracle

    def run(self, load: Load, mode: Mode) -> Readings:
        with self._meter.running(Mode.TIME):
            if self._oracle is None:
                self._generate(load, 1)
            else:
                self._oracle.truths = []
                plain = self._generate(load, (DRAFT_TOKENS + 1) * (_STEPS[mode] + 2))
                self._oracle.truths = [reply.prompt + reply.ids for reply in plain]
        readings: Readings = []
        replies: list[Reply] = []

        def on_token(reply: Reply) -> bool:
            # This runs on the engine's thread, so its own time is counted as ds4's.
            if reply is not replies[0]:
                return len(readings) > _STEPS[mode]
            settled = all(len(each.tokens) >= _SETTLING_TOKENS for each in replies)
            # A verified draft gives several tokens, of which only one can end a step.
            length = len(reply.prompt) + len(reply.tokens)
            ends_step = self._oracle is None or length % _ROUND_TOKENS == 1
            if settled and ends_step and len(readings) <= _STEPS[mode]:
                readings.append(self._meter.reading())
            return len(readings) > _STEPS[mode]

        with self._meter.running(mode):
            self._generate(load, 200, on_token, replies)
        return readings

    def _generate(
        self, load: Load, max_tokens: int, on_token: object = None, replies: list | None = None
    ) -> list[Reply]:
        replies = [] if replies is None else replies
        sampling = {"temperature": 1.0, "top_k": TOP_K, "top_p": TOP_P, "logprobs": None}
        sampling["presence_penalty"] = load.presence_penalty
        with self._driver.paused():
            for seed, prompt in enumerate(load.prompts()):
                options = {"on_token": on_token, "seed": seed, **sampling}
                replies.append(self._driver.submit(prompt, max_tokens, **options))
        self._driver.wait(*replies)
        self._driver.idle_status()
        for reply in replies:
            if reply.error:
                raise reply.error
        return replies


@contextmanager
def start_ds4(folder: Path, meter: Meter, kernels: str, drafts: bool) -> Iterator[Ds4]:
    """With `drafts`, every step verifies DRAFT_TOKENS drafted tokens for each stream."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("DS4_MAC_SETTINGS", "metal")
        oracle = None
        if drafts:
            oracle = Oracle([], period=_ROUND_TOKENS).install(patch)
            oracle.depth = DRAFT_TOKENS
            open_gate(patch)
        with closing(Driver(folder, kernels=kernels, memory_mb=4096)) as driver:
            yield Ds4(driver, meter, oracle)
