"""The thread that owns one encoder, as other threads see it."""

import contextvars
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np

from ds4.cancellation import check_cancelled
from ds4.engine.build import release_thread
from ds4.engine.encoders.turns import turns
from ds4.errors import EngineError, ModelError
from ds4.model import device, memory
from ds4.model.encoder import EncoderInput, EncoderModel, Vectors
from ds4.model.source.recipe import Recipe
from ds4.model.source.source import ModelSource
from ds4.settings import Settings


@dataclass(frozen=True, kw_only=True)
class EncoderProfile:
    parameters: int
    quantization: str | None
    weight_bytes: int
    kernels: str
    dimensions: int
    context: int
    """The most tokens in one input."""


class EncoderEngine:
    def __init__(self, source: ModelSource, recipe: Recipe, settings: Settings) -> None:
        self._settings = settings
        self._batch_tokens = 2048 if device.has_gpu() else 768
        self._model: EncoderModel | None = None
        self._thread = ThreadPoolExecutor(1, "ds4-encoder", device.borrow_cpu_stream)
        try:
            self.profile = self._thread.submit(self._load, source, recipe).result()
        except BaseException:
            self.close()
            raise

    def run(self, inputs: Sequence[EncoderInput]) -> Vectors:
        """Blocks until every input has its row. Within `cancellable`, it stops after a layer.

        A caller queues one batch at a time, so a query waits for a batch and not for a corpus.
        """
        rows = np.empty((len(inputs), self.profile.dimensions), np.float32)
        for indices in self._batches(inputs):
            batch = [inputs[index] for index in indices]
            try:
                result = self._thread.submit(contextvars.copy_context().run, self._run, batch)
            except RuntimeError:
                raise EngineError("the engine has shut down") from None
            rows[indices] = result.result()
        return rows

    def close(self) -> None:
        # An executor that is already shut down refuses the call.
        with suppress(RuntimeError):
            self._thread.submit(self._release)
        self._thread.shutdown()

    def _batches(self, inputs: Sequence[EncoderInput]) -> Iterator[list[int]]:
        """Longest first, so that stock attention pads little."""
        order = sorted(range(len(inputs)), key=lambda index: -len(inputs[index].tokens))
        start = 0
        while start < len(order):
            count = max(1, self._batch_tokens // len(inputs[order[start]].tokens))
            yield order[start : start + count]
            start += count

    def _load(self, source: ModelSource, recipe: Recipe) -> EncoderProfile:
        model = self._model = EncoderModel(source, recipe, self._settings)
        free_bytes = memory.memory_budget(self._settings) - model.weight_bytes
        affordable = free_bytes // model.token_bytes
        context = min(recipe.max_tokens or affordable, model.max_positions, affordable)
        if context < min(model.max_positions, recipe.max_tokens or 64, 64):
            raise ModelError(f"{source.name} leaves no memory to run in; raise --memory-mb")
        self._batch_tokens = min(self._batch_tokens, affordable)
        self._reserve(model, self._batch_tokens)
        memory.wire()
        return EncoderProfile(
            parameters=model.parameters,
            quantization=model.quantization,
            weight_bytes=model.weight_bytes,
            kernels=model.ops.name,
            dimensions=model.dimensions,
            context=context,
        )

    def _run(self, batch: Sequence[EncoderInput]) -> Vectors:
        check_cancelled()
        if (model := self._model) is None:
            raise EngineError("the engine has shut down")
        longer = len(batch[0].tokens) > self._batch_tokens
        if longer:
            self._reserve(model, len(batch[0].tokens))
        try:
            with turns.encoding() as pause:

                def between_layers() -> None:
                    check_cancelled()
                    pause()

                return model.run(batch, between_layers)
        finally:
            if longer:
                self._reserve(model, self._batch_tokens)

    def _reserve(self, model: EncoderModel, tokens: int) -> None:
        size = model.weight_bytes + tokens * model.token_bytes
        # A budget of its own keeps the encoder from claiming a share of the memory for caches.
        own = replace(self._settings, memory_mb=size // memory.MB + 1)
        memory.draw(size, model.weight_bytes, own)

    def _release(self) -> None:
        self._model = None
        release_thread()
