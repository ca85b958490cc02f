"""What is on disk, within the byte limit. One worker thread touches the files, in order."""

import logging
import os
import threading
import time
from collections.abc import Collection, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from ds4.cache.disk import files
from ds4.cache.disk.files import File
from ds4.cache.disk.format import Label, encode, most_bytes
from ds4.cache.disk.tree import Piece, Tree
from ds4.model.state.snapshot import Snapshot

log = logging.getLogger(__name__)

_claimed: set["DiskStore"] = set()
"""The stores of this process's models. Those under one root share one limit."""
_claims_lock = threading.RLock()
"""Held while a store reads other keys' folders, so that none of them is claimed meanwhile."""


class DiskStore:
    """Holds one key's files, and evicts those of any key that no model is using."""

    def __init__(self, folder: Path, model: str, limit: int) -> None:
        self.model = model
        self.limit = limit
        self.tree = Tree(folder)
        self.worker = ThreadPoolExecutor(1, thread_name_prefix="ds4-disk")
        self._others: list[Tree] = []
        self._other_versions: list[File] = []
        self._known_siblings: set[DiskStore] = set()
        self._lock: int | None = None
        self._writing: tuple[Piece, Future[int]] | None = None

    @property
    def claimed(self) -> bool:
        return self._lock is not None

    @property
    def nbytes(self) -> int:
        return self._evictable_bytes + sum(each.tree.nbytes for each in self._known_siblings)

    def claim(self) -> None:
        """Lock the key's folder and read what is there, unless another server has it."""
        own = self.tree.folder
        files.make_private(own)
        with _claims_lock:
            self._lock = files.lock(own)
            if self._lock is None:
                return
            self._take_in(self.tree)
            _claimed.add(self)
            self._survey_others()
        self.trim()

    def trim(self) -> None:
        """Evict what is past the limit. Call it only while no checkpoint is being written."""
        self._make_space(0, ())

    def write(
        self, parent: Piece | None, label: Label, snapshot: Snapshot, pinned: Collection[Piece]
    ) -> Piece | None:
        """Start on one file, which joins the tree in `settle`. None if it cannot fit."""
        assert self._writing is None, "one piece at a time bounds the memory in flight"
        if not self._make_space(most_bytes(label, snapshot.layers, snapshot.arrays), pinned):
            return None
        piece = Piece(files.file_path(self.tree.folder, label), label, 0, time.time(), parent)
        self._writing = piece, self.worker.submit(_write, piece, snapshot)
        return piece

    def settle(self) -> bool:
        """Take note of the write in flight if it has ended. False if it has not."""
        if self._writing is None:
            return True
        piece, future = self._writing
        if not future.done():
            return False
        self._writing = None
        try:
            piece.nbytes = future.result()
        except Exception as error:
            log.warning("Cannot write a checkpoint to %s: %s", piece.path.parent, reason(error))
        else:
            self.tree.add(piece)
        return True

    def touch(self, pieces: Collection[Piece]) -> Future[set[Path]]:
        """Note a use. The result is the files that someone else has deleted."""
        now = time.time()
        for piece in pieces:
            piece.used = now
        return self.worker.submit(files.touch, [piece.path for piece in pieces])

    def discard(self, pieces: Iterable[Piece]) -> None:
        """Delete these pieces, and any others that then lead to no point of resuming."""
        removed = [path for piece in pieces for path in self.tree.remove(piece)]
        self._delete(removed + self.tree.sweep())

    def flush(self) -> Future[None]:
        """A future that is done once every write and deletion so far has reached the files."""
        return self.worker.submit(lambda: None)

    def close(self) -> None:
        self.worker.shutdown()
        with _claims_lock:
            _claimed.discard(self)
            self._known_siblings = set()
            if self._lock is not None:
                os.close(self._lock)
                self._lock = None

    @property
    def _evictable_bytes(self) -> int:
        trees = sum(tree.nbytes for tree in (self.tree, *self._others))
        return trees + sum(file.nbytes for file in self._other_versions)

    def _siblings(self) -> set["DiskStore"]:
        root = self.tree.folder.parent
        return {each for each in _claimed.copy() if each.tree.folder.parent == root} - {self}

    def _survey_others(self) -> None:
        own = self.tree.folder
        self._others = []
        self._other_versions = [file for file in self._other_versions if file.path.parent == own]
        with _claims_lock, suppress(OSError):
            self._known_siblings = self._siblings()
            for folder in files.key_folders(own.parent):
                with suppress(OSError):
                    if folder != own and not files.in_use(folder):
                        self._others.append(Tree(folder))
                        self._take_in(self._others[-1])
                        folder.rmdir()

    def _own_limit(self) -> int:
        """What the other loaded models leave. One that has over an equal part must trim itself."""
        if self._siblings() != self._known_siblings:
            self._survey_others()
        part = self.limit // (1 + len(self._known_siblings))
        return self.limit - sum(min(each.tree.nbytes, part) for each in self._known_siblings)

    def _take_in(self, tree: Tree) -> None:
        found = list(files.scan(tree.folder))
        tree.adopt(found)
        self._other_versions += [file for file in found if file.other_version]
        orphans = [f.path for f in found if f.path not in tree.pieces and not f.other_version]
        if orphans:
            log.warning("Deleting %d damaged or orphaned files in %s", len(orphans), tree.folder)
            files.delete(orphans)

    def _make_space(self, nbytes: int, pinned: Collection[Piece]) -> bool:
        allowed_bytes = self._own_limit() - nbytes
        if self._evictable_bytes > allowed_bytes:
            self._delete(self.tree.sweep(pinned))
        while self._evictable_bytes > allowed_bytes:
            if self._other_versions:
                self._delete([self._other_versions.pop().path])
                continue
            trees = (self.tree, *self._others)
            leaves = ((t, leaf) for t in trees for leaf in t.leaves() if leaf not in pinned)
            victim = min(leaves, key=lambda pair: self._worth(*pair), default=None)
            if victim is None:
                return False
            tree, leaf = victim
            self._delete(tree.remove(leaf) + tree.sweep(pinned))
        return True

    def _worth(self, tree: Tree, leaf: Piece) -> tuple[bool, float]:
        """Least for files of earlier weights or settings of this model, and then by last use."""
        return tree is self.tree or leaf.label.model != self.model, leaf.used

    def _delete(self, paths: list[Path]) -> None:
        if paths:
            self.worker.submit(files.delete, paths)


def reason(error: Exception) -> str:
    return error.strerror if isinstance(error, OSError) and error.strerror else str(error)


def _write(piece: Piece, snapshot: Snapshot) -> int:
    data = encode(piece.label, snapshot.layers, snapshot.arrays)
    files.write(piece.path, data)
    return len(data)
