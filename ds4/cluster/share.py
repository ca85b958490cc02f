"""What every rank does at start-up: load its share, probe it, and compare notes."""

import hashlib
import json
import logging
from collections.abc import Callable
from dataclasses import astuple, dataclass
from importlib.metadata import version
from typing import Any

import mlx.core as mx
from mlx import nn

from ds4.cluster.division import load_share
from ds4.cluster.link import Link
from ds4.cluster.lockstep import Lockstep
from ds4.cluster.memory import Room
from ds4.errors import ModelError
from ds4.kernels.ops import Ops
from ds4.kernels.selection import select_ops
from ds4.model.fit import MB, memory_budget
from ds4.model.forward.hooks import intercept
from ds4.model.forward.runner import Runner
from ds4.model.forward.span import Span, Step
from ds4.model.install_kernels import install_kernels
from ds4.model.loading import LoadedModel
from ds4.model.source.folder import ModelFolder, find_model
from ds4.model.state.cache import Footprint
from ds4.model.state.quantized import quantize_caches
from ds4.settings import Parallel, Settings

log = logging.getLogger(__name__)


class RankRunner(Runner):
    """Runs each pass in step with the other ranks, and takes only paths that suit them all."""

    def __init__(self, model: nn.Module, ops: Ops, link: Link) -> None:
        self._link = link
        self._lockstep = Lockstep(link)
        # Some probes call the model themselves.
        intercept(model, self._call_in_step)
        super().__init__(model, ops)

    def run_pass(self, spans: list[Span]) -> Step:
        """One call of the model. If it raises, the spans' caches are beyond repair."""
        logits = any(span.logits for span in spans)
        return self._lockstep.run(lambda: Runner._pass(self, spans), logits)

    def _pass(self, spans: list[Span]) -> Step:
        return self.run_pass(spans)

    def _call_in_step(self, stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return self._lockstep.run(lambda: stock(*args, **kwargs))

    def _reproduces(self, expected: mx.array) -> bool:
        return not self._link.any(not super()._reproduces(expected))

    def _can_capture(self) -> bool:
        return not self._link.any(not super()._can_capture())


@dataclass(frozen=True)
class Share:
    model: LoadedModel
    ops: Ops
    memory: int


def find_together(link: Link, settings: Settings) -> ModelFolder:
    memory = sum(link.gather(memory_budget(settings)))
    folder = link.together(
        lambda: find_model(settings.model, settings.trust_remote_code, memory=memory), ModelError
    )
    config = hashlib.sha256(json.dumps(folder.config, sort_keys=True).encode()).hexdigest()
    own = {name: version(name) for name in ("ds4", "mlx", "mlx-lm")}
    own |= {"config.json": config[:12], "the weights": f"{folder.weight_bytes} bytes"}
    own["--kv-bits"] = str(settings.kv_bits or "off")
    first, *others = link.gather(own)
    for rank, other in enumerate(others, 1):
        for name, value in first.items():
            if other.get(name) != value:
                raise ModelError(
                    f"ranks 0 and {rank} differ in {name} ({value} and {other.get(name)}); "
                    "give every rank the same"
                )
    return folder


def load_together(link: Link, folder: ModelFolder, settings: Settings, way: Parallel) -> Share:
    def load() -> tuple[Share, str]:
        memory = memory_budget(settings)
        model, taken = load_share(folder, settings.trust_remote_code, memory, link.group, way)
        if settings.kv_bits:
            quantize_caches(model.module, settings.kv_bits, folder.name)
        ops = select_ops(settings)
        install_kernels(model.module, ops)
        return Share(model, ops, memory), taken

    share, taken = link.together(load, ModelError)
    if len(set(link.gather(taken))) > 1:
        raise ModelError("the ranks differ in --parallel; give every rank the same")
    size = share.model.weight_bytes / MB
    log.info("Rank %d of %d, %s parallel: %.0f MB of weights", link.rank, link.size, taken, size)
    return share


def gather_rooms(link: Link, share: Share, footprint: Footprint) -> list[Room]:
    rooms = link.gather([share.memory - share.model.weight_bytes, astuple(footprint)])
    return [Room(free, Footprint(*sizes)) for free, sizes in rooms]
