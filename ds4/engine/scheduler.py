"""Decides which sequences run in a step, and how many tokens each gets."""

from collections.abc import Iterator
from dataclasses import dataclass

from ds4.cache.store import CheckpointStore
from ds4.engine.admission import Admission
from ds4.engine.chunk_sizer import ALONE_SECONDS, SHARED_SECONDS, ChunkSizer
from ds4.engine.request import Resume
from ds4.engine.sequence import Sequence
from ds4.speculate.draft import Draft


@dataclass(frozen=True, slots=True)
class Work:
    sequence: Sequence
    tokens: int
    samples: bool
    """Whether these are the sequence's last known tokens, so that the next is drawn."""
    draft: Draft | None = None


class Scheduler:
    def __init__(
        self, admission: Admission, store: CheckpointStore, pace: ChunkSizer, max_batch: int
    ) -> None:
        self._admission = admission
        self._store = store
        self._pace = pace
        self._max_batch = max_batch
        self.waiting: list[Sequence] = []
        self.running: list[Sequence] = []

    def admissible(self) -> Iterator[Sequence]:
        """Waiting sequences in order of arrival, for as long as the batch has a free place."""
        for sequence in list(self.waiting):
            if len(self.running) >= self._max_batch:
                return
            if not self._admission.follows(sequence, self.running):
                yield sequence

    def admit(self, sequence: Sequence) -> Resume | None:
        resume = self._admission.admit(sequence, self.running)
        if resume is not None:
            self.waiting.remove(sequence)
            self.running.append(sequence)
        return resume

    def plan(self) -> list[Work]:
        self._reserve()
        ready = [sequence for sequence in self.running if sequence.room > 0]
        decodes = [Work(sequence, 1, True) for sequence in ready if sequence.uncomputed == 1]
        prefills = [sequence for sequence in ready if sequence.uncomputed > 1]
        return decodes + self._chunks(prefills, SHARED_SECONDS if decodes else ALONE_SECONDS)

    def release(self, sequence: Sequence, keep: bool = True) -> None:
        """Take a sequence out, and hand what it computed to the store."""
        (self.running if sequence in self.running else self.waiting).remove(sequence)
        checkpoint, sequence.checkpoint = sequence.checkpoint, None
        sequence.in_flight, sequence.lanes = False, []
        if checkpoint is not None and keep:
            # The store trims the tokens to those computed, and a preempted sequence needs all.
            sequence.tokens = sequence.tokens[:]
            self._store.put(checkpoint)

    def _reserve(self) -> None:
        """When replies outgrow memory together, the latest arrivals step back and redo later."""
        for sequence in list(self.running):
            while sequence in self.running and not self._has_memory(sequence):
                latest = max(self.running, key=lambda other: other.number)
                self.release(latest)
                self.waiting.insert(0, latest)

    def _has_memory(self, sequence: Sequence) -> bool:
        return sequence.is_reserved or self._admission.extend(sequence, self.running)

    def _chunks(self, prefills: list[Sequence], seconds: float) -> list[Work]:
        if not prefills:
            return []
        left = self._pace.chunk(seconds, max(sequence.computed for sequence in prefills))
        chunks = []
        # Short prompts go first, so that none waits for a long one; the oldest always moves.
        for sequence in sorted(prefills, key=lambda sequence: sequence.uncomputed):
            share = left if left > 0 or sequence is not prefills[0] else self._pace.shortest
            tokens = min(sequence.uncomputed, share)
            if tokens > 0:
                chunks.append(Work(sequence, tokens, tokens == sequence.uncomputed))
                left -= tokens
        # A first token must not wait for someone else's long chunk in the same step.
        finishing = [chunk for chunk in chunks if chunk.samples]
        return [
            Work(chunk.sequence, min(chunk.tokens, self._pace.shortest), False)
            if finishing and not chunk.samples
            else chunk
            for chunk in chunks
        ]
