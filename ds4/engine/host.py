"""Where the model runs: in this one process, unless a cluster puts its rank 0 in this place."""

from dataclasses import dataclass
from queue import SimpleQueue
from typing import TypeVar

from ds4.kernels.selection import select_ops
from ds4.kernels.verdict import Verdict
from ds4.model.fit import memory_budget
from ds4.model.forward.runner import Runner
from ds4.model.install_kernels import install_kernels
from ds4.model.loading import LoadedModel, load_model
from ds4.model.source.folder import ModelFolder, find_model
from ds4.model.state.quantized import quantize_caches
from ds4.model.warmup import warmup
from ds4.settings import Settings

Message = TypeVar("Message")


@dataclass(frozen=True)
class Hosted:
    model: LoadedModel
    runner: Runner
    memory: int
    """The budget for its weights and caches."""


class Host:
    """All but `find` run on the MLX thread."""

    def find(self, settings: Settings) -> ModelFolder:
        memory = memory_budget(settings)
        return find_model(settings.model, settings.trust_remote_code, memory=memory)

    def load(self, folder: ModelFolder, settings: Settings) -> Hosted:
        memory = memory_budget(settings)
        model = load_model(folder, settings.trust_remote_code, memory)
        if settings.kv_bits:
            quantize_caches(model.module, settings.kv_bits, folder.name)
        ops = select_ops(settings)
        install_kernels(model.module, ops)
        return Hosted(model, Runner(model.module, ops), memory)

    def calibrate(self, runner: Runner) -> tuple[Verdict, ...]:
        return runner.ops.calibrate(lambda: warmup(runner))

    def wait(self, mail: SimpleQueue[Message], seconds: float | None) -> Message:
        """How the idle engine waits. Raises queue.Empty when the time is up."""
        return mail.get(timeout=seconds)
