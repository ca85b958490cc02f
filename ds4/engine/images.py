"""Turns the images that the cache lacks into features, in short pieces between steps."""

import logging
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, wait

import mlx.core as mx
from cachetools import LRUCache

from ds4.cache.budget import Budget
from ds4.cache.prefix_cache import PrefixCache
from ds4.engine.batch import BACKGROUND_SECONDS, SHARED_SECONDS
from ds4.engine.sequence import Admitted, Failure, Result, Sequence
from ds4.errors import RequestError
from ds4.model import memory
from ds4.model.architectures.towers.loading import Vision
from ds4.model.architectures.towers.tower import Pieces, run_until
from ds4.model.forward.images import PromptImages
from ds4.model.memory import MB
from ds4.tokens import ImageRows, ModelInput

log = logging.getLogger(__name__)

_MOST_FEATURE_BYTES = 256 * MB
_DECODE_WAIT_SECONDS = 0.02
"""How long an engine with nothing else to do waits for pixels, before it looks for requests."""

_Content = tuple[bytes, tuple[int, int]]


class _Job:
    """One image on its way to features. All the sequences that show it share the job."""

    def __init__(self, image: ImageRows, decoders: ThreadPoolExecutor) -> None:
        self.content = _content(image)
        self.grid = image.grid
        self.pixels = decoders.submit(image.pixels)
        self.pieces: Pieces | None = None
        self.features: mx.array | None = None
        self.error: Exception | None = None


class ImageEncoder:
    """Used on the MLX thread only.

    Features of recent images are kept, for when an image's rows must be computed again: at another
    position once reasoning is dropped before it, or because the nearest mark lies before it.
    """

    def __init__(
        self, vision: Vision | str, budget: Budget, cache: PrefixCache, context: int
    ) -> None:
        """In place of a tower, `vision` may say why there is none."""
        self._vision = vision
        self._budget = budget
        self._cache = cache
        self._decoders = ThreadPoolExecutor(2, "ds4-image")
        self._jobs: dict[_Content, _Job] = {}
        most_bytes = min(budget.cache_bytes // 32, _MOST_FEATURE_BYTES)
        self._recent = LRUCache[_Content, mx.array](most_bytes, lambda features: features.nbytes)
        self._rebuilding: tuple[ModelInput, PromptImages] | None = None
        self._has_memory = False
        self._turn = 0
        self.encoded = 0
        self._tower_bytes = 0 if isinstance(vision, str) else vision.weight_bytes + most_bytes
        # A tower that leaves no room at all is never loaded, so it takes nothing from the context.
        self.context = budget.longest(context, self._tower_bytes) or context
        """What is left of the model's context beside the tower."""

    def step(self, running: list[Sequence], alone: bool) -> Iterator[Result]:
        """Work briefly on the running sequences' images. `alone` says that no pass could run.

        A sequence with images is started here, once all those that it needs are decoded, so that
        a damaged one fails it before its reply has begun.
        """
        needs: dict[Sequence, list[_Job]] = {}
        for sequence in running:
            if self._has_memory:
                sequence.fit_into(self.context)
            if sequence.input.images and not sequence.has_ended:
                try:
                    sequence.images = sequence.images or self._images_of(sequence.input)
                    if jobs := self._collect(sequence.images, sequence.computed):
                        self._take_memory(sequence.reserved_bytes)
                        needs[sequence] = jobs
                except Exception as error:
                    yield Failure(sequence, error)
                    continue
                if sequence.held_resume and all(job.pixels.done() for job in jobs):
                    failed = next(filter(None, (job.pixels.exception() for job in jobs)), None)
                    if not isinstance(failed, Exception):
                        yield Admitted(sequence, sequence.held_resume)
                    else:
                        del needs[sequence]
                        yield Failure(sequence, failed)
        self._keep_only({job for jobs in needs.values() for job in jobs})
        if not needs:
            return
        free_bytes = self._budget.cache_bytes - sum(each.reserved_bytes for each in running)
        self._cache.shrink(free_bytes)
        if free_bytes < 0 and not (self.encoded or alone):
            return  # The tower's weights have no room until some other sequence ends.
        if started := [sequence for sequence in needs if not sequence.held_resume]:
            self._turn += 1
            chosen = started[self._turn % len(started)]
            self._advance(needs[chosen], BACKGROUND_SECONDS if chosen.is_warm else SHARED_SECONDS)
        elif alone:
            wait([job.pixels for job in self._jobs.values()], _DECODE_WAIT_SECONDS)

    def for_rebuild(self, prefix: ModelInput, start: int) -> PromptImages:
        """The images of a rebuild that has reached `start`. Works briefly on one that stops it."""
        if self._rebuilding is None or self._rebuilding[0] is not prefix:
            self._rebuilding = prefix, self._images_of(prefix)
        images = self._rebuilding[1]
        jobs = self._collect(images, start, start + 1)
        self._keep_only(set(jobs))
        if jobs:
            self._take_memory(0)
            self._cache.shrink(self._budget.cache_bytes)
            wait([jobs[0].pixels], _DECODE_WAIT_SECONDS)
            self._advance(jobs, BACKGROUND_SECONDS)
        return images

    def rest(self) -> None:
        """No request or rebuild is left, so free what they were using."""
        self._rebuilding = None
        self._keep_only(set())

    def forget(self) -> None:
        """Free the features of recent images."""
        self._recent.clear()

    def close(self) -> None:
        self.rest()
        self._decoders.shutdown(wait=False, cancel_futures=True)

    def _images_of(self, prompt: ModelInput) -> PromptImages:
        if isinstance(self._vision, str):
            raise RequestError(f"this model cannot see images: {self._vision}")
        return PromptImages(self._vision.splicing, prompt.images)

    def _collect(self, images: PromptImages, start: int, before: int | None = None) -> list[_Job]:
        """Hand over the features that are ready for the rows from `start` on, and drop others.

        Returns jobs for the missing images, or only for those that begin `before` a row.
        """
        held, images.features, jobs = images.features, {}, []
        for image in images.within(start):
            job = self._jobs.get(_content(image))
            if job and job.error:
                raise job.error
            known = (
                held.get(image),
                job.features if job else None,
                self._recent.get(_content(image)),
            )
            if ready := [features for features in known if features is not None]:
                images.features[image] = ready[0]
            elif before is None or image.start < before:
                job = job or _Job(image, self._decoders)
                jobs.append(self._jobs.setdefault(job.content, job))
        return jobs

    def _keep_only(self, wanted: set[_Job]) -> None:
        for job in set(self._jobs.values()) - wanted:
            self._jobs.pop(job.content).pixels.cancel()

    def _take_memory(self, sequence_bytes: int) -> None:
        """Before the first image, move the tower's bytes from the caches' share to the weights'."""
        if self._has_memory:
            return
        assert isinstance(self._vision, Vision)
        size, budget = self._tower_bytes, self._budget
        if budget.cache_bytes_beside(size) < max(sequence_bytes, 1):
            raise RequestError(
                f"the vision tower needs {size / MB:.0f} MB, which with this prompt does not fit "
                f"in the memory budget of {budget.allowance.most_bytes / MB:.0f} MB; "
                "raise --memory-mb"
            )
        log.info("Loading the vision tower: %.0f MB", self._vision.weight_bytes / MB)
        memory.add_weights(budget.allowance, size)
        self._has_memory = True

    def _advance(self, jobs: list[_Job], seconds: float) -> None:
        """Run at least one piece of the tower, and more until the time is up."""
        assert isinstance(self._vision, Vision)
        deadline = time.perf_counter() + seconds
        for job in dict.fromkeys(jobs):
            if not job.pixels.done():
                return
            try:
                job.pieces = job.pieces or self._vision.encode(job.pixels.result(), job.grid)
                job.features = run_until(job.pieces, deadline)
            except Exception as error:
                job.error = error
            if job.features is None:
                return
            if not self.encoded:
                memory.wire()
            self.encoded += 1
            if job.features.nbytes <= self._recent.maxsize:
                self._recent[job.content] = job.features


def _content(image: ImageRows) -> _Content:
    return image.digest, image.grid
