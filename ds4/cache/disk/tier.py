"""The disk tier as the prefix cache sees it. A failure here costs a miss and a log line."""

import logging
import time
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from weakref import WeakKeyDictionary

from ds4.cache.checkpoint import Checkpoint, Match
from ds4.cache.disk.loading import DiskMatch, Load, UnreadableError, find
from ds4.cache.disk.saving import Saver, is_worth_storing
from ds4.cache.disk.store import DiskStore
from ds4.model.state.cache import SequenceCache
from ds4.model.state.snapshot import Snapshots
from ds4.tokens import Tokens

log = logging.getLogger(__name__)

SETTLE_SECONDS = 0.25
"""Idle time before writing. By then it is known which reasoning the next turn will drop."""
OVERDUE_SECONDS = 1.0
"""Idle time after which writing no longer waits for rebuilds."""
BUSY_SECONDS = 2.0
"""Time after which writing no longer waits for the engine to fall idle."""
_BUSY_SHARE = 0.05
"""The part of its time that a busy engine gives to writing."""
_LONGEST_BUSY_PAUSE = 0.5
_POLL_SECONDS = 0.002

_LEAST_GAIN = 16
_LOADED_PER_GAINED = 32
"""A load reads the whole prefix, so it must save more tokens the longer that is."""


class DiskTier:
    def __init__(
        self,
        store: DiskStore,
        snapshots: Snapshots,
        new_cache: Callable[[], SequenceCache],
        min_tokens: int,
    ) -> None:
        self.store = store
        self._snapshots = snapshots
        self._new_cache = new_cache
        self._min_read_tokens = min_tokens
        self._saver = Saver(store, snapshots, min_tokens)
        self._saved: WeakKeyDictionary[Checkpoint, object] = WeakKeyDictionary()
        self._saving: Iterator[None] | None = None
        self._being_saved: set[Checkpoint] = set()
        self._active_at = 0.0
        self._due_at: float | None = None
        """When a busy engine writes next. None if all has been written."""
        self._load: Load | None = None
        self._load_is_awaited = False

    def match(self, tokens: Tokens, limit: int, in_memory: Match | None) -> DiskMatch | None:
        """A stored prefix, if it beats the match in memory by enough to pay for loading."""
        self.store.settle()
        match = find(self.store.tree, tokens, limit)
        if match is None or not is_worth_storing(tokens, match.position, self._min_read_tokens):
            return None
        least = max(_LEAST_GAIN, match.position // _LOADED_PER_GAINED)
        gain = match.position - (in_memory.position if in_memory else 0)
        return match if gain >= least else None

    def load(self, match: DiskMatch, alone: bool) -> SequenceCache | None:
        """Do a short piece of a load. After None, match again: the files may have proved bad."""
        if self._load is None or self._load.match != match:
            self._drop_load()
            self._load = Load(match, self.store, self._snapshots, self._new_cache())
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
        self.store.settle()
        self.store.discard([bad])
        return None

    def drop_unwanted_load(self) -> None:
        """Abandon a load that no request has asked for since the last call, and free its memory."""
        if not self._load_is_awaited:
            self._drop_load()
        self._load_is_awaited = False

    def note_activity(self) -> None:
        """The engine is at work, so there may be something new to write once it has settled."""
        self._active_at = time.monotonic()
        self._due_at = self._due_at or self._active_at + BUSY_SECONDS

    def forget(self, checkpoint: Checkpoint) -> None:
        """Stop reading a checkpoint that is about to change. What has been written stays."""
        if checkpoint in self._being_saved:
            self._saving, self._being_saved = None, set()

    @property
    def is_overdue(self) -> bool:
        """Whether `save` must go before any rebuild."""
        return self._due_at is not None and time.monotonic() - self._active_at >= OVERDUE_SECONDS

    def save(self, checkpoints: Iterable[Checkpoint]) -> float | None:
        """Do one short piece of writing. Returns the seconds until the next, if one is left."""
        unsaved = self._unsaved(checkpoints) if self._saving is None else self._being_saved
        if self._saving is None and self._due_at is None and not unsaved:
            return None
        early = self._active_at + SETTLE_SECONDS - time.monotonic()
        if unsaved and early > 0:
            return early
        return _POLL_SECONDS if self._advance(checkpoints) else None

    @property
    def is_due_while_busy(self) -> bool:
        return self._due_at is not None and time.monotonic() >= self._due_at

    def save_while_busy(self, checkpoints: Iterable[Checkpoint]) -> None:
        """Do one short piece of writing, and put off the next for many times as long."""
        started = time.monotonic()
        if self._advance(checkpoints):
            now = time.monotonic()
            self._due_at = now + min((now - started) / _BUSY_SHARE, _LONGEST_BUSY_PAUSE)

    def trim(self) -> None:
        """Give up the space that another loaded model has begun to use."""
        if self._saving is None and self._load is None and self.store.settle():
            self.store.trim()

    def read_short_prefixes(self) -> None:
        self._min_read_tokens = 0

    def save_short_prefixes(self) -> None:
        self._saver = Saver(self.store, self._snapshots, _LEAST_GAIN, marks_end=True)
        self._saved.clear()  # Those that count as saved may lack marks that are now wanted.

    def close(self, checkpoints: Iterable[Checkpoint]) -> None:
        self._drop_load()
        self._saving = None
        for _ in self._save_all(self._unsaved(checkpoints)):
            self.store.flush().result()
        self.store.close()

    def _advance(self, checkpoints: Iterable[Checkpoint]) -> bool:
        """Take writing one piece further. False once all has been written."""
        if self._saving is None:
            unsaved = self._unsaved(checkpoints)
            self._saving, self._being_saved = self._save_all(unsaved), set(unsaved)
        for _ in self._saving:
            return True
        self._saving, self._being_saved, self._due_at = None, set(), None
        return False

    def _unsaved(self, checkpoints: Iterable[Checkpoint]) -> list[Checkpoint]:
        least = self._saver.min_tokens
        long = (each for each in checkpoints if is_worth_storing(each.keys, each.useful, least))
        return [each for each in long if self._saved.get(each) != _version(each)]

    def _save_all(self, checkpoints: list[Checkpoint]) -> Iterator[None]:
        store = self.store
        if checkpoints and not store.claimed:
            # The server that had the folder may have ended since.
            with suppress(OSError):
                store.claim()
        while not store.settle():
            yield
        for checkpoint in checkpoints:
            try:
                yield from self._saver.save(checkpoint) if store.claimed else ()
            except Exception:
                log.exception("Cannot save a checkpoint")
            # It counts as saved even if the write failed or its files are evicted later, since
            # trying again would never end.
            self._saved[checkpoint] = _version(checkpoint)
        store.discard(())
        flushed = store.flush()
        while not flushed.done():
            yield

    def _drop_load(self) -> None:
        if self._load is not None:
            self._load.cancel()
            self._load = None


def _version(checkpoint: Checkpoint) -> object:
    return checkpoint.owner, checkpoint.useful, zlib.crc32(checkpoint.keys)
