"""Rank 0: the engine's Host in a cluster."""

import logging
import math
import time
from contextlib import suppress
from dataclasses import replace
from queue import Empty, SimpleQueue

from ds4.cluster.link import BrokenClusterError, Link
from ds4.cluster.memory import tightest
from ds4.cluster.mirror import MirroredRunner, Orders
from ds4.cluster.share import find_together, prepare_together
from ds4.engine.host import Host, Message
from ds4.errors import ModelError
from ds4.kernels.verdict import Verdict
from ds4.model.forward.runner import Runner
from ds4.model.prepare import PreparedModel
from ds4.model.source.config import head_kind
from ds4.model.source.find import find_for
from ds4.model.source.source import ModelSource
from ds4.model.warmup import warmup
from ds4.settings import Parallel, Settings

log = logging.getLogger(__name__)

_SHORTEST_REST_SECONDS = 0.002
_LONGEST_REST_SECONDS = 0.05
"""A request to an idle cluster waits up to this long for the followers to wake."""


class Leader(Host):
    def __init__(self, link: Link, way: Parallel) -> None:
        self._link = link
        self._way = way
        self._orders = Orders(link)
        self._leading = False

    def find(self, settings: Settings) -> ModelSource:
        return find_together(self._link, settings)

    def prepare(self, source: ModelSource, settings: Settings) -> tuple[PreparedModel, int]:
        model, ranks = prepare_together(self._link, source, settings, self._way, MirroredRunner)
        assert isinstance(model.runner, MirroredRunner)
        model.runner.lead(self._orders, stateful=any(rank.footprint.bounded for rank in ranks))
        self._leading = True
        return model, model.weight_bytes + tightest(ranks)

    def find_vision(self, source: ModelSource, runner: Runner) -> str:
        if source.config.get("vision_config"):
            return "ds4 cannot use its vision tower in a cluster"
        return "it has no vision tower"

    def calibrate(self, runner: Runner) -> tuple[Verdict, ...]:
        def warmup_everywhere() -> None:
            warmup(runner)
            self._orders.send("calibrate")

        return runner.ops.calibrate(warmup_everywhere)

    def wait(self, mail: SimpleQueue[Message], seconds: float | None) -> Message:
        """A rank that waits in a collective spins, so the followers are told how long to sleep."""
        deadline = time.monotonic() + (math.inf if seconds is None else seconds)
        rest = _SHORTEST_REST_SECONDS
        while (left := deadline - time.monotonic()) > 0:
            # The link records the failure, and its watcher thread stops the server.
            with suppress(BrokenClusterError):
                self._orders.send("rest", min(rest, left), rest == _LONGEST_REST_SECONDS)
            with suppress(Empty):
                return mail.get(timeout=min(rest, left))
            rest = min(2 * rest, _LONGEST_REST_SECONDS)
        raise Empty

    def dismiss(self) -> None:
        """End the followers, once the engine has ended."""
        if self._leading:
            with suppress(BrokenClusterError):
                self._orders.send("stop")


def for_cluster(settings: Settings) -> Settings:
    """Turns off what a cluster lacks, or refuses it if it was asked for by name."""
    options = settings.speculation
    head = any(kind in ("draft-mtp", "draft-dflash") for kind in options.types)
    if not head and options.draft_model is not None:
        source = find_for(settings, options.draft_model, or_head=True)
        head = head_kind(source.config) is not None
    if head:
        raise ModelError(
            "MTP and DFlash heads do not run in a cluster; use n-grams or a whole draft model"
        )
    if settings.kv_disk_space_mb:
        log.info("A cluster keeps its checkpoints in memory only, so the disk tier is off")
    return replace(settings, kv_disk_space_mb=0)
