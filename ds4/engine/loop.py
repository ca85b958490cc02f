"""The step loop: schedule, execute, update. Everything here happens on the MLX thread."""

import logging

from ds4.allocator import return_freed_memory
from ds4.cache.budget import Budget
from ds4.cache.prefix_cache import PrefixCache
from ds4.engine.executor import Executor
from ds4.engine.images import ImageEncoder
from ds4.engine.scheduler import Scheduler
from ds4.engine.sequence import Failure, Result
from ds4.engine.status import Status
from ds4.errors import EngineError
from ds4.model import device
from ds4.model.memory import MB

log = logging.getLogger(__name__)


class StepLoop:
    def __init__(
        self,
        scheduler: Scheduler,
        executor: Executor,
        images: ImageEncoder,
        cache: PrefixCache,
        budget: Budget,
    ) -> None:
        self.scheduler = scheduler
        self.cache = cache
        self._executor = executor
        self._images = images
        self.budget = budget

    @property
    def has_requests(self) -> bool:
        return bool(self.scheduler.running or self.scheduler.waiting or self._executor.is_ahead)

    def step(self) -> None:
        batch = self.scheduler.schedule()
        for result in self._executor.execute(batch):
            self._update(result)
        for result in self._images.step(self.scheduler.running, alone=not batch):
            self._update(result)
        self.scheduler.end_step(batch, self._executor.timing)

    def background(self) -> float | None:
        """Do one short piece of cache work. Returns the seconds until the next, if one is left."""
        seconds = self.cache.work(self._executor.prefill, self._images.for_rebuild)
        if seconds is None:
            self._images.rest()
            device.release_pool()
        return seconds

    def give_up_memory(self, spare_latest: bool) -> None:
        """The system is short of memory: free at least half of what the checkpoints hold."""
        self._images.forget()
        if freed := self.cache.halve(spare_latest):
            device.release_pool()
            return_freed_memory()
            log.info("The system is short of memory: gave up %.0f MB of checkpoints", freed / MB)

    def fit_budget(self) -> None:
        """Give way to the process's other models, with which this one shares memory and disk."""
        self.cache.shrink(self.budget.cache_bytes - self.status().live_bytes)
        self.cache.trim_disk()

    def close(self) -> None:
        """Fail the requests that are left, and save the cache."""
        for sequence in (*self.scheduler.running, *self.scheduler.waiting):
            sequence.fail(EngineError("the engine is shutting down"))
        self.step()
        self._images.close()
        self.cache.close()

    def status(self) -> Status:
        running = self.scheduler.running
        return Status(
            running=len(running),
            waiting=len(self.scheduler.waiting),
            budget_bytes=self.budget.total_bytes,
            weight_bytes=self.budget.weight_bytes,
            live_bytes=sum(sequence.reserved_bytes for sequence in running),
            gpu_bytes=device.gpu_bytes(),
            forwarded_tokens=self._executor.forwarded_tokens,
            encoded_images=self._images.encoded,
            **vars(self.cache.status()),
        )

    def _update(self, result: Result) -> None:
        result.sequence.update(result)
        if isinstance(result, Failure) and result.on_device:
            self.scheduler.discard(result.sequence)
            # A reply that has just ended may have been stored with the failed step in its cache.
            # The likeliest cause is lack of memory, so all the other checkpoints go too.
            self.cache.shrink(0)
