"""A rank other than 0. It repeats rank 0's passes and cache operations on its own share."""

import logging
import time
from collections.abc import Callable, Sequence
from typing import Any

import mlx.core as mx

from ds4.cluster.link import BrokenClusterError, Link
from ds4.cluster.share import RankRunner, find_together, prepare_together
from ds4.errors import EngineError
from ds4.model import device, memory
from ds4.model.forward.span import Span
from ds4.model.memory import memory_budget
from ds4.model.state.cache import Mark, SequenceCache
from ds4.settings import Parallel, Settings

log = logging.getLogger(__name__)

_Reference = tuple[int, int | None]


class Follower:
    def __init__(self, link: Link, settings: Settings, way: Parallel) -> None:
        self._link = link
        source = find_together(link, settings)
        model, _ = prepare_together(link, source, settings, way, RankRunner)
        assert isinstance(model.runner, RankRunner)
        self._runner = model.runner
        memory.draw(memory_budget(settings), model.weight_bytes, settings)
        self.caches: dict[int, SequenceCache] = {}
        self.marks: dict[int, Mark] = {}
        self._unnamed: list[Mark] = []

    def follow(self, until: str = "stop") -> bool:
        """Carry out orders up to the one named. False if rank 0 has stopped instead."""
        actions: dict[str, Callable[..., None]] = {
            "new": self._new,
            "free": self._free,
            "run": self._run,
            "name_marks": self._name_marks,
            "mark": self._mark,
            "keep": lambda mark: mx.async_eval(self._find(mark).arrays()),
            "compact": lambda cache: self.caches[cache].compact(),
            "fork": self._fork,
            "grow": lambda cache, tokens: self.caches[cache].grow(tokens),
            "rewind": lambda cache, mark: self.caches[cache].rewind(self._find(mark)),
            "keep_rows": lambda cache, start, rows: self.caches[cache].keep_rows(start, rows),
            "calibrate": self._calibrate,
            "rest": self._rest,
        }
        while True:
            for name, *arguments in self._link.broadcast():
                if name == "stop":
                    return False
                actions[name](*arguments)
            if name == until:
                return True

    def _new(self, cache: int) -> None:
        self.caches[cache] = self._runner.new_cache()

    def _free(self, number: int) -> None:
        self.caches.pop(number, None)
        self.marks.pop(number, None)

    def _run(self, described: Sequence[Sequence[Any]]) -> None:
        spans = [Span(self.caches[cache], *rest) for cache, *rest in described]
        try:
            step = self._runner.run_pass(spans)
        except BrokenClusterError:
            raise
        except EngineError as error:
            # The step failed on rank 0 too, which will order these caches replaced.
            log.warning("A step failed: %s", error)
            return
        mx.async_eval([span.cache.arrays() for span in spans])
        self._unnamed = [mark for own in step.marks for mark in own]

    def _name_marks(self, numbers: Sequence[int]) -> None:
        self.marks.update(zip(numbers, self._unnamed, strict=True))
        self._unnamed = []

    def _mark(self, cache: int, number: int) -> None:
        self.marks[number] = self.caches[cache].mark()

    def _fork(self, cache: int, mark: _Reference, number: int) -> None:
        self.caches[number] = self.caches[cache].fork(self._find(mark))

    def _find(self, mark: _Reference) -> Mark:
        position, number = mark
        return Mark(position, ()) if number is None else self.marks[number]

    def _calibrate(self) -> None:
        # Rank 0 has just ordered the warm-up passes, so the ops have seen every shape.
        self._runner.ops.calibrate(lambda: None)
        memory.wire()

    def _rest(self, seconds: float, long_idle: bool) -> None:
        if long_idle:
            device.release_pool()
        time.sleep(seconds)
