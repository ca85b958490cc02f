"""Writes one checkpoint, in pieces that each keep the engine thread only briefly."""

import logging
from collections.abc import Collection, Generator, Iterator
from dataclasses import dataclass

from ds4.cache.checkpoint import Checkpoint
from ds4.cache.disk.format import Label
from ds4.cache.disk.store import DiskStore
from ds4.cache.disk.tree import Piece, Route
from ds4.model.state.snapshot import Snapshot, Snapshots
from ds4.tokens import Tokens, as_tokens

log = logging.getLogger(__name__)

PIECE_BYTES = 16 << 20

MARK_GAP = 64
"""A mark within this many tokens of the one before is not worth its bytes."""


@dataclass(frozen=True)
class Saver:
    store: DiskStore
    snapshots: Snapshots
    min_tokens: int
    marks_end: bool = False
    """Whether a checkpoint's end gets a mark however close the one before it is."""

    def save(self, checkpoint: Checkpoint) -> Iterator[None]:
        """Yields while the worker is busy. It may be dropped there, and a later call goes on."""
        tokens = checkpoint.keys[: checkpoint.useful]
        route = yield from self._checked_route(tokens)
        if not self.snapshots.states:
            yield from self._save_rows(checkpoint, len(tokens), route, set(route.rows))
            return
        kept = self._choose_marks(checkpoint, route)
        stored = route.whole_marks()
        needed = {_latest(stored | kept, fork) for fork in route.forks} | kept
        superseded = [piece for at, piece in route.marks.items() if at not in needed]
        for piece in superseded:
            # They stay until the new marks are written, but go first if those need their space.
            piece.used = 0
        pinned = {*route.rows, *(piece for at, piece in route.marks.items() if at in kept)}
        for position in sorted(kept - stored):
            if not (yield from self._save_rows(checkpoint, position, route, pinned)):
                return
            if not (yield from self._save_mark(checkpoint, position, route, pinned)):
                return
        self.store.discard(superseded)

    def _checked_route(self, tokens: Tokens) -> Generator[None, None, Route]:
        """The tree's route for these tokens, without any files that something else has deleted."""
        tree = self.store.tree
        route = tree.route(tokens)
        pieces = {piece for tip in route.marks.values() for piece in tip.lineage()}
        pieces.update(route.rows)
        touched = self.store.touch(pieces)
        while not touched.done():
            yield
        if not (gone := touched.result()):
            return route
        log.warning("%d checkpoint files have gone from %s", len(gone), tree.folder)
        self.store.discard(piece for piece in pieces if piece.path in gone)
        return tree.route(tokens)

    def _choose_marks(self, checkpoint: Checkpoint, route: Route) -> set[int]:
        """A mark for the end, and for each place where a later prompt is likely to branch."""
        useful, stored, chosen = checkpoint.useful, route.whole_marks(), set[int]()
        for branch in sorted({min(at, useful) for at in (*checkpoint.branches, useful)}):
            fresh, older = checkpoint.cache.resumable(branch), _latest(stored | chosen, branch)
            is_worth = is_worth_storing(checkpoint.keys, fresh, self.min_tokens)
            gap = 1 if self.marks_end and branch == useful else MARK_GAP
            gains = is_worth and (not older or fresh - older >= gap)
            chosen.add(fresh if gains else older)
        return self._fitting(chosen - {0})

    def _fitting(self, marks: set[int]) -> set[int]:
        """The latest marks that fit on disk with their rows. Rows without a mark are useless."""
        kept: set[int] = set()
        for position in sorted(marks, reverse=True):
            trial = kept | {position}
            rows = max(trial) * self.snapshots.bytes_per_token
            if rows + sum(map(self.snapshots.footprint.mark_bytes, trial)) < self.store.limit:
                kept = trial
        return kept

    def _save_rows(
        self, checkpoint: Checkpoint, end: int, route: Route, pinned: set[Piece]
    ) -> Generator[None, None, bool]:
        # A piece is what eviction takes at a time, so it must be a small part of the limit.
        most = min(PIECE_BYTES, self.store.limit // 16) / (self.snapshots.bytes_per_token + 4)
        while (start := route.covered) < end:
            stop = min(end, start + max(int(most), 1))
            parent, resumable = route.rows_before(start), not self.snapshots.states
            label = self._label(parent, start, checkpoint.keys[start:stop], 0, resumable)
            snapshot = self.snapshots.rows(checkpoint.cache, start, stop)
            piece = yield from self._write(parent, label, snapshot, pinned)
            if piece is None:
                return False
            route.rows.append(piece)
            route.covered = stop
        return True

    def _save_mark(
        self, checkpoint: Checkpoint, position: int, route: Route, pinned: set[Piece]
    ) -> Generator[None, None, bool]:
        piece = route.marks.get(position) or route.rows_before(position)
        while piece is not None and not piece.label.resumable:
            first = piece.label.states
            snapshot = self.snapshots.state(checkpoint.cache, position, first, PIECE_BYTES)
            states = first + len(snapshot.layers)
            whole = states == self.snapshots.states
            label = self._label(piece, position, as_tokens(()), states, whole)
            piece = yield from self._write(piece, label, snapshot, pinned)
        return piece is not None

    def _label(
        self, parent: Piece | None, start: int, tokens: Tokens, states: int, resumable: bool
    ) -> Label:
        name = parent.label.name if parent else self.store.tree.key
        return Label(self.store.model, name, start, tokens, states, resumable)

    def _write(
        self, parent: Piece | None, label: Label, snapshot: Snapshot, pinned: set[Piece]
    ) -> Generator[None, None, Piece | None]:
        piece = self.store.write(parent, label, snapshot, pinned)
        yield
        while not self.store.settle():
            yield
        if piece is None or piece.path not in self.store.tree.pieces:
            return None
        pinned.add(piece)
        return piece


def is_worth_storing(keys: Tokens, length: int, min_tokens: int) -> bool:
    """A short prefix is quicker to compute again, unless that takes the vision tower."""
    return length >= min_tokens or min(keys[:length], default=0) < 0


def _latest(marks: Collection[int], limit: int) -> int:
    return max((at for at in marks if at <= limit), default=0)
