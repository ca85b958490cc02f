"""Where the model runs. `Host` is this one process, and a cluster's rank 0 overrides it."""

from queue import SimpleQueue
from typing import TypeVar

from ds4.kernels.verdict import Verdict
from ds4.model.architectures.towers.loading import Vision, find_vision
from ds4.model.forward.runner import Runner
from ds4.model.memory import memory_budget
from ds4.model.prepare import PreparedModel, prepare_model
from ds4.model.source.find import find_for
from ds4.model.source.source import ModelSource
from ds4.model.warmup import RunnerStep, warmup
from ds4.settings import Settings

Message = TypeVar("Message")


class Host:
    """All methods but `find` run on the MLX thread."""

    shares_memory = False
    """Whether `memory_mb` is the budget of all the process's models, as it is in a server."""

    def find(self, settings: Settings) -> ModelSource:
        budget = memory_budget(settings)
        return find_for(settings, settings.model, budget_bytes=budget)

    def prepare(self, source: ModelSource, settings: Settings) -> tuple[PreparedModel, int]:
        """Also returns the most bytes that the model's weights and caches may take."""
        return prepare_model(source, settings), memory_budget(settings)

    def find_vision(self, source: ModelSource, runner: Runner) -> Vision | str:
        """The model's vision tower, or why it has none that can run here."""
        return find_vision(source, runner)

    def calibrate(self, runner: Runner) -> tuple[Verdict, ...]:
        return runner.ops.calibrate(lambda: warmup(runner), RunnerStep(runner))

    def wait(self, mail: SimpleQueue[Message], seconds: float | None) -> Message:
        """How the idle engine waits. Raises queue.Empty when the time is up."""
        return mail.get(timeout=seconds)
