"""The disk tier as the step loop sees it. A failure here costs a miss and a log line."""

import logging
import time
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from weakref import WeakKeyDictionary

from ds4.cache.checkpoint import Checkpoint, Match
from ds4.cache.disk.loading import DiskMatch, Load, UnreadableError, find
from ds4.cache.disk.saving import Saver
from ds4.cache.disk.store import DiskStore
from ds4.model.state.cache import SequenceCache
from ds4.model.state.snapshot import Snapshots
from ds4.tokens import Tokens

log = logging.getLogger(__name__)

SETTLE_SECONDS = 0.25
"""Of idleness before writing, in which the turn's sequel is predicted and its reasoning dropped."""
OVERDUE_SECONDS = 1.0
"""Of idleness after which writing no longer waits for rebuilds."""
_POLL_SECONDS = 0.002

_LEAST_GAIN = 16
_LOADED_PER_GAINED = 32
"""A load reads the whole prefix, so it must save more tokens the longer that is."""


class DiskTier:
    def __init__(
        self,
        shelf: DiskStore,
        snapshots: Snapshots,
        new_cache: Callable[[], SequenceCache],
        min_tokens: int,
    ) -> None:
        self.shelf = shelf
        self._snapshots = snapshots
        self._new_cache = new_cache
        self._min_tokens = min_tokens
        self._saver = Saver(shelf, snapshots, min_tokens)
        self._saved: WeakKeyDictionary[Checkpoint, object] = WeakKeyDictionary()
        self._saving: Iterator[None] | None = None
        self._busy_at = 0.0
        self._caught_up = True
        self._load: Load | None = None
        self._load_is_awaited = False

    def match(self, tokens: Tokens, limit: int, in_memory: Match | None) -> DiskMatch | None:
        """A stored prefix, if it beats the match in memory by enough to pay for loading."""
        self.shelf.settle()
        match = find(self.shelf.tree, tokens, limit)
        if match is None or match.position < self._min_tokens:
            return None
        least = max(_LEAST_GAIN, match.position // _LOADED_PER_GAINED)
        gain = match.position - (in_memory.position if in_memory else 0)
        return match if gain >= least else None

    def load(self, match: DiskMatch, alone: bool) -> SequenceCache | None:
        """Do a short piece of a load. After None, match again: the files may have proved bad."""
        if self._load is None or self._load.match != match:
            self._drop_load()
            self._load = Load(match, self.shelf, self._snapshots, self._new_cache())
        self._load_is_awaited = True
        try:
            if not self._load.advance(alone):
                return None
        except UnreadableError as error:
            log.warning("Cannot use the checkpoint %s: %s", error.piece.path, error)
            bad = error.piece
            # The future holds the error, whose frames would keep the load's arrays in a cycle.
            error.__traceback__ = None
        except Exception:
            log.exception("Cannot restore the checkpoint %s", match.last.path)
            bad = match.last.lineage()[0]
        else:
            cache, self._load = self._load.cache, None
            return cache
        self._drop_load()
        # The worker takes jobs in order, so any earlier write has ended.
        self.shelf.settle()
        self.shelf.discard([bad])
        return None

    def end_admissions(self) -> None:
        """A load that no request asked for in this step has lost its memory reservation."""
        if not self._load_is_awaited:
            self._drop_load()
        self._load_is_awaited = False

    def pause(self) -> None:
        """The checkpoints are about to change. What has been written stays."""
        self._saving = None
        self._busy_at = time.monotonic()
        self._caught_up = False

    @property
    def overdue(self) -> bool:
        """Whether `save` must go before any rebuild."""
        late = not self._caught_up and time.monotonic() - self._busy_at >= OVERDUE_SECONDS
        return late or self._saving is not None

    def save(self, checkpoints: Iterable[Checkpoint]) -> float | None:
        """Do one short piece of writing. Returns the seconds until the next, if one is left."""
        if self._saving is None:
            unsaved = self._unsaved(checkpoints)
            if self._caught_up and not unsaved:
                return None
            early = self._busy_at + SETTLE_SECONDS - time.monotonic()
            if unsaved and early > 0:
                return early
            self._saving = self._save_all(unsaved)
        for _ in self._saving:
            return _POLL_SECONDS
        self._saving, self._caught_up = None, True
        return None

    def close(self, checkpoints: Iterable[Checkpoint]) -> None:
        self._drop_load()
        self._saving = None
        for _ in self._save_all(self._unsaved(checkpoints)):
            self.shelf.flush().result()
        self.shelf.close()

    def _unsaved(self, checkpoints: Iterable[Checkpoint]) -> list[Checkpoint]:
        long = (each for each in checkpoints if each.useful >= self._min_tokens)
        return [each for each in long if self._saved.get(each) != _version(each)]

    def _save_all(self, checkpoints: list[Checkpoint]) -> Iterator[None]:
        shelf = self.shelf
        if checkpoints and not shelf.claimed:
            # The server that had the folder may have ended since.
            with suppress(OSError):
                shelf.claim()
        while not shelf.settle():
            yield
        for checkpoint in checkpoints:
            try:
                yield from self._saver.save(checkpoint) if shelf.claimed else ()
            except Exception:
                log.exception("Cannot save a checkpoint")
            # Also after a failure, and though it is evicted later: trying again would never end.
            self._saved[checkpoint] = _version(checkpoint)
        shelf.discard(())
        flushed = shelf.flush()
        while not flushed.done():
            yield

    def _drop_load(self) -> None:
        if self._load is not None:
            self._load.cancel()
            self._load = None


def _version(checkpoint: Checkpoint) -> object:
    return checkpoint.owner, checkpoint.useful, zlib.crc32(checkpoint.tokens)
