"""Brings a stored prefix back: the worker reads and checks it, the engine thread fills layers."""

import threading
import time
from collections.abc import Iterator
from concurrent.futures import wait
from dataclasses import dataclass

from ds4.cache.disk.format import DamagedError, read_content
from ds4.cache.disk.store import DiskStore, reason
from ds4.cache.disk.tree import Piece, Tree
from ds4.model.state.cache import SequenceCache
from ds4.model.state.snapshot import Snapshot, Snapshots
from ds4.tokens import Tokens

SLICE_SECONDS = 0.02
"""How long running streams wait for a load in each step, give or take one layer."""


class UnreadableError(Exception):
    def __init__(self, piece: Piece, error: Exception) -> None:
        super().__init__(reason(error))
        self.piece = piece


@dataclass(frozen=True)
class DiskMatch:
    last: Piece
    position: int
    diverged: int | None
    """Where the tokens leave what is stored, if that goes on."""


def find(tree: Tree, tokens: Tokens, limit: int) -> DiskMatch | None:
    """The stored prefix that resumes furthest into the first `limit` tokens."""
    route = tree.route(tokens)
    position = min(route.covered, limit)
    last = route.rows_before(position)
    if last is not None and not last.label.resumable:
        position = max((at for at in route.whole_marks() if at <= limit), default=0)
        last = route.marks.get(position)
    diverged = route.covered if route.covered in route.forks else None
    return None if last is None else DiskMatch(last, position, diverged)


class Load:
    """One read in progress. Each array is freed once it is in the cache, to keep memory low."""

    def __init__(
        self, match: DiskMatch, store: DiskStore, snapshots: Snapshots, cache: SequenceCache
    ) -> None:
        self.match = match
        self.cache = cache
        self._snapshots = snapshots
        self._filling: Iterator[None] | None = None
        self._cancelled = threading.Event()
        pieces = match.last.lineage()
        store.touch(pieces)
        # The worker gets no reference to this load, since only the MLX thread may free the cache.
        self._read = store.worker.submit(_read, snapshots, pieces, match.position, self._cancelled)

    def advance(self, alone: bool) -> bool:
        """True once the cache is ready. With nothing else to run, it waits a little."""
        if self._filling is None:
            if not wait([self._read], SLICE_SECONDS if alone else 0).done:
                return False
            rows, states = self._read.result()
            self._filling = self._snapshots.restore(self.cache, self.match.position, rows, states)
        deadline = time.perf_counter() + SLICE_SECONDS
        return all(time.perf_counter() < deadline for _ in self._filling)

    def cancel(self) -> None:
        self._cancelled.set()


def _read(
    snapshots: Snapshots, pieces: list[Piece], position: int, cancelled: threading.Event
) -> tuple[Snapshot, list[Snapshot]]:
    rows: list[Snapshot] = []
    states: list[Snapshot] = []
    for piece in pieces:
        if cancelled.is_set():
            return Snapshot(), []
        try:
            snapshot = Snapshot(*read_content(piece.path))
        except (DamagedError, OSError) as error:
            raise UnreadableError(piece, error) from error
        (rows if piece.label.tokens else states).append(snapshot)
    starts = [piece.label.start for piece in pieces[: len(rows)]]
    return snapshots.join_rows(rows, [*starts, position]), states
