"""What every rank does at start-up: check that all agree, then load and probe its share."""

import hashlib
import json
import logging
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import astuple, dataclass
from importlib.metadata import version
from typing import Any

from mlx import nn

from ds4.cluster.division import CUTS, choose_way
from ds4.cluster.link import Link
from ds4.cluster.lockstep import Lockstep
from ds4.cluster.memory import RankMemory
from ds4.errors import ModelError
from ds4.kernels.ops import Ops
from ds4.model.adapter import adapter_identity
from ds4.model.forward.runner import Runner
from ds4.model.forward.span import Span, Step
from ds4.model.memory import MB, memory_budget
from ds4.model.patching import intercept
from ds4.model.prepare import Placement, PreparedModel, prepare_model
from ds4.model.source.find import find_for
from ds4.model.source.source import ModelSource
from ds4.model.state.cache import Footprint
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

    def agree(self, holds: bool) -> bool:
        return not self._link.any(not holds)


@dataclass(frozen=True)
class _Rank(Placement):
    link: Link
    way: Parallel
    runner: type[RankRunner]

    def shard(self, module: nn.Module, name: str) -> str:
        CUTS[self.way](module, self.link.group)
        return f"a rank's share of {name}"

    def together(self) -> AbstractContextManager[None]:
        return self.link.together(ModelError)

    def probe(self, module: nn.Module, ops: Ops) -> Runner:
        return self.runner(module, ops, self.link)


def find_together(link: Link, settings: Settings) -> ModelSource:
    """Raises on every rank unless all have the same model and software."""
    budget = sum(link.gather(memory_budget(settings)))
    with link.together(ModelError):
        source = find_for(settings, settings.model, budget_bytes=budget)
        adapter = adapter_identity(settings.adapter)[:12] if settings.adapter else "none"
    size = sum(file.stat().st_size for file in source.weight_files)
    config = hashlib.sha256(json.dumps(source.config, sort_keys=True).encode()).hexdigest()
    own = {name: version(name) for name in ("ds4", "mlx", "mlx-lm")}
    own |= {"config.json": config[:12], "the weights": f"{size} bytes"}
    own["--adapter"] = adapter
    own["--kv-bits"] = str(settings.kv_bits or "off")
    first, *others = link.gather(own)
    for rank, other in enumerate(others, 1):
        for name, value in first.items():
            if other.get(name) != value:
                raise ModelError(
                    f"ranks 0 and {rank} differ in {name} ({value} and {other.get(name)}); "
                    "give every rank the same"
                )
    return source


def prepare_together(
    link: Link, source: ModelSource, settings: Settings, way: Parallel, runner: type[RankRunner]
) -> tuple[PreparedModel, list[RankMemory]]:
    """Returns this rank's share, and what memory each rank has left."""
    with link.together(ModelError):
        way = choose_way(source, link.group, way)
    if len(set(link.gather(way))) > 1:
        raise ModelError("the ranks differ in --parallel; give every rank the same")
    model = prepare_model(source, settings, _Rank(link, way, runner))
    size = model.weight_bytes / MB
    log.info("Rank %d of %d, %s parallel: %.0f MB of weights", link.rank, link.size, way, size)
    own = memory_budget(settings) - model.weight_bytes, astuple(model.runner.footprint)
    return model, [RankMemory(free, Footprint(*sizes)) for free, sizes in link.gather(own)]
