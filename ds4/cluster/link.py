"""Small messages between the ranks, sent through the same collectives as the model's tensors."""

import json
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import mlx.core as mx
import numpy as np
from mlx.core.distributed import all_sum
from numpy.typing import NDArray

from ds4.errors import Ds4Error, EngineError

_FRAME_WORDS = 256
"""The size of a message's first frame, which starts with its length. Most fit in it."""


class BrokenClusterError(EngineError):
    """The ranks are no longer in step, and cannot get back."""


class Link:
    """Every rank must make the same calls in the same order."""

    def __init__(self, group: mx.distributed.Group) -> None:
        self.group = group
        self.rank = group.rank()
        self.size = group.size()
        self.broken = threading.Event()
        self.failure = ""
        self.heard_at = time.monotonic()

    def broadcast(self, message: object = None, source: int = 0) -> Any:
        """Returns the source's message on every rank. It is JSON, so it cannot carry code."""
        text = json.dumps(message, separators=(",", ":")).encode() if self.rank == source else b""
        body = np.frombuffer(text + b" " * (-len(text) % 4), np.int32)
        first = self._sum(np.append(np.int32(len(body)), body[: _FRAME_WORDS - 1]), _FRAME_WORDS)
        length, words = int(first[0]), first[1:]
        if length > len(words):
            words = np.append(words, self._sum(body[len(words) :], length - len(words)))
        return json.loads(words[:length].tobytes())

    def gather(self, message: object) -> list[Any]:
        return [self.broadcast(message, source) for source in range(self.size)]

    def any(self, vote: bool) -> bool:
        return bool(self._sum(np.array([vote], np.int32), self.size)[0])

    @contextmanager
    def together(self, kind: type[Ds4Error]) -> Iterator[None]:
        """If the block raises on any rank, every rank raises a `kind` with the first message."""
        try:
            yield
        except Exception as error:
            self.any(True)
            known = isinstance(error, Ds4Error)
            own = str(error) if known else f"{type(error).__name__}: {error}"
            raise kind(self._first_failure(own)) from error
        if self.any(False):
            raise kind(self._first_failure(None))

    def fail(self, reason: str) -> BrokenClusterError:
        if not self.broken.is_set():
            self.failure = f"the cluster has broken up: {reason}"
            self.broken.set()
        return BrokenClusterError(self.failure)

    def _first_failure(self, own: str | None) -> str:
        failures = self.gather(own)
        rank, failure = next((rank, text) for rank, text in enumerate(failures) if text is not None)
        return str(failure) if failures.count(failure) == self.size else f"rank {rank}: {failure}"

    def _sum(self, words: NDArray[np.int32], size: int) -> NDArray[np.int32]:
        # The ring backend reports a lost peer only once. A later call would wait for ever.
        if self.broken.is_set():
            raise BrokenClusterError(self.failure)
        padded = mx.array(np.pad(words, (0, size - len(words))))
        try:
            # This runs on the CPU, because Metal ends a process whose GPU waits some seconds.
            total = all_sum(padded, group=self.group, stream=mx.cpu)
            mx.eval(total)
        except RuntimeError as error:
            raise self.fail(str(error)) from error
        self.heard_at = time.monotonic()
        return np.array(total)
