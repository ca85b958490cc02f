"""Decides which sequences run in a step, with how much memory, and how many tokens each gets."""

from collections import Counter
from typing import TYPE_CHECKING

from ds4.cache.budget import Budget
from ds4.cache.messages import Resume
from ds4.cache.prefix_cache import PrefixCache
from ds4.engine.batch import (
    ALONE_SECONDS,
    BACKGROUND_SECONDS,
    SHARED_SECONDS,
    ChunkSizer,
    StepTiming,
    Work,
)
from ds4.engine.sequence import Admitted, Sequence, SequenceStatus
from ds4.tokens import common_prefix

if TYPE_CHECKING:
    from ds4.engine.drafts.drafting import Drafting

_REPLY_ALLOWANCE = 512
"""Reply tokens reserved at a time. Reserving a whole max_tokens would keep most batches at one."""

_LONGEST_SCORED_CHUNK = 64
"""Each token of a prompt that is being scored needs a row of logits, of up to a megabyte."""


class Scheduler:
    def __init__(
        self,
        cache: PrefixCache,
        budget: Budget,
        chunks: ChunkSizer,
        drafting: "Drafting | None",
        max_batch: int,
    ) -> None:
        self._cache = cache
        self._budget = budget
        self._chunks = chunks
        self._drafting = drafting
        self._max_batch = max_batch
        self.waiting: list[Sequence] = []
        self.running: list[Sequence] = []

    def schedule(self) -> list[Work]:
        """The next step's work: a token for each reply, with any drafts, and a chunk of prefill.

        It is empty if nothing can run, or if the tokens in flight must be read first.
        """
        for sequence in (*self.running, *self.waiting):
            if sequence.cancel_requested and not sequence.has_ended:
                sequence.finish("cancelled")
        self._retire()
        if not (self._admit() and self._extend_reservations()):
            return []
        ready = [each for each in self.running if each.free_tokens or not each.request.max_tokens]
        ready = [sequence for sequence in ready if sequence.computable(1)]
        decodes = [Work.of(sequence, 1) for sequence in ready if sequence.uncomputed == 1]
        prefills = [sequence for sequence in ready if sequence.uncomputed > 1]
        seconds = SHARED_SECONDS if decodes else ALONE_SECONDS
        if prefills and prefills[0].is_warm:
            seconds = BACKGROUND_SECONDS
        batch = decodes + self._prefill(prefills, seconds)
        return self._drafting.add_drafts(batch) if self._drafting else batch

    def end_step(self, batch: list[Work], timing: StepTiming) -> None:
        """Hand the caches of the sequences that have ended to the prefix cache."""
        if self._drafting:
            self._drafting.record(batch, timing)
        self._retire()
        self._cache.end_step()
        self._budget.allowance.lower_claim(self._live_bytes, is_waiting=bool(self.waiting))

    def discard(self, sequence: Sequence) -> None:
        """Drop a sequence's cache instead of storing it."""
        self._release(sequence, keep=False)

    @property
    def _live_bytes(self) -> int:
        return sum(sequence.reserved_bytes for sequence in self.running)

    def _retire(self) -> None:
        for sequence in self.running:
            if sequence.has_ended:
                self._release(sequence)
        self.running = [sequence for sequence in self.running if not sequence.has_ended]
        self.waiting = [sequence for sequence in self.waiting if not sequence.has_ended]

    def _release(self, sequence: Sequence, keep: bool = True) -> None:
        checkpoint, sequence.checkpoint = sequence.checkpoint, None
        sequence.in_flight, sequence.lanes, sequence.images = False, [], None
        if checkpoint is not None:
            self._cache.release(checkpoint, keep, sequence.request.warm_tokens)

    def _preempt(self, sequence: Sequence) -> bool:
        """Send a sequence back to wait. False if the token that it has in flight is in the way."""
        if sequence.in_flight:
            # Without that token it could resume only from an earlier mark.
            return False
        self._release(sequence)
        sequence.status = SequenceStatus.WAITING
        self.running.remove(sequence)
        self.waiting.append(sequence)
        return True

    def _admit(self) -> bool:
        """Start the waiting sequences that fit. False if a preemption has to wait for a token."""
        paused = self._pause_warm_requests()
        for sequence in self._in_turn_order():
            if sequence in paused:
                continue
            try:
                while (admitted := self._try_to_admit(sequence)) is None:
                    if (surplus := self._surplus_choice(sequence)) is None:
                        return True
                    if not self._preempt(surplus):
                        return False
            except Exception as error:
                sequence.fail(error)
                admitted = True
            if sequence.has_ended:
                self._retire()
            if not admitted:
                break
        return True

    def _pause_warm_requests(self) -> set[Sequence]:
        """Only the latest warm request runs, and only alone. Returns those that must wait."""
        everyone = (*self.running, *self.waiting)
        paused = {sequence for sequence in everyone if sequence.is_warm}
        if paused and len(paused) == len(everyone):
            paused.remove(max(paused, key=lambda sequence: sequence.number))
        for sequence in paused.intersection(self.running):
            self._preempt(sequence)
        return paused

    def _replace_warm_requests(self, newcomer: Sequence) -> None:
        """End the earlier warm requests whose work the newcomer will do."""
        for warm in self.waiting:
            shared = warm.request.warm_tokens
            if shared is None or warm.has_ended or warm.number > newcomer.number:
                continue
            if common_prefix(warm.input.keys, newcomer.input.keys) >= shared:
                # A listener hears of a start before an end, even if nothing was computed.
                warm.update(Admitted(warm, Resume(cached=0, source="none")))
                warm.finish("cancelled")

    def _in_turn_order(self) -> list[Sequence]:
        """Every request's first choice goes before any request's second, and then by arrival."""
        if not self.waiting:
            return []
        taken = Counter(sequence.request.group for sequence in self.running)
        turns = []
        for sequence in sorted(self.waiting, key=lambda sequence: sequence.number):
            turns.append((taken[sequence.request.group], sequence.number, sequence))
            taken[sequence.request.group] += 1
        return [sequence for *_, sequence in sorted(turns)]

    def _surplus_choice(self, newcomer: Sequence) -> Sequence | None:
        """A running choice whose request has at least two more places than the newcomer's."""
        taken = Counter(sequence.request.group for sequence in self.running)
        latest = max(self.running, key=lambda each: (taken[each.request.group], each.number))
        return latest if taken[latest.request.group] > taken[newcomer.request.group] + 1 else None

    def _try_to_admit(self, sequence: Sequence) -> bool | None:
        """None if it lacks a place or memory, and False if it waits for the disk or another model.

        True lets the next in turn try, also if this one only waits for a shared prefix.
        """
        if len(self.running) >= self._max_batch:
            return None
        keys, limit = sequence.input.keys, sequence.resume_limit
        if not (sequence.awaits_leader and sequence.awaits_leader()):
            sequence.awaits_leader = self._cache.share_prefill(keys, limit)
        if sequence.awaits_leader:
            return True
        marks = {*sequence.request.marks, sequence.prompt_length - 1}
        found = self._cache.lookup(keys, limit, marks)
        free_bytes = self._reserve(sequence, found.plan.most)
        if free_bytes < 0 and self.running:
            return None
        if not self._budget.allowance.claim(
            self._live_bytes + sequence.reserved_bytes, is_new=True
        ):
            self._cache.shrink(self._budget.cache_bytes - self._live_bytes)
            return False
        if (acquired := self._cache.acquire(found, sequence.number, free_bytes)) is None:
            return False
        sequence.checkpoint, resume = acquired
        self.waiting.remove(sequence)
        self.running.append(sequence)
        self._replace_warm_requests(sequence)
        # A checkpoint that was taken over may hold longer buffers than this sequence needs.
        self._cache.shrink(self._reserve(sequence, found.plan.most))
        if sequence.input.images:
            sequence.held_resume = resume
        else:
            sequence.update(Admitted(sequence, resume))
        return True

    def _extend_reservations(self) -> bool:
        """When replies outgrow memory together, the latest arrivals are preempted.

        False if a preemption has to wait for a token.
        """
        for sequence in list(self.running):
            while sequence.checkpoint and not (sequence.is_reserved or self._extend(sequence)):
                if not self._preempt(max(self.running, key=lambda other: other.number)):
                    return False
        return True

    def _extend(self, sequence: Sequence) -> bool:
        """Reserve a running sequence's next stretch. False if the others leave no room for it."""
        assert sequence.checkpoint is not None
        assert sequence.checkpoint.plan is not None
        held = sequence.reserved_tokens, sequence.reserved_bytes
        free_bytes = self._reserve(sequence, sequence.checkpoint.plan.most)
        is_crowded = free_bytes < 0 and len(self.running) > 1
        if is_crowded or not self._budget.allowance.claim(self._live_bytes, is_new=False):
            sequence.reserved_tokens, sequence.reserved_bytes = held
            return False
        self._cache.shrink(free_bytes)
        return True

    def _reserve(self, sequence: Sequence, marks: int) -> int:
        """Set the sequence's reservation. Returns the bytes that this leaves for checkpoints."""
        ahead = min(sequence.free_tokens, _REPLY_ALLOWANCE)
        tokens = sequence.reserved_tokens = len(sequence.tokens) + sequence.in_flight + ahead
        footprint = self._budget.footprint
        held = sequence.checkpoint.cache.nbytes if sequence.checkpoint else 0
        sequence.reserved_bytes = (
            max(footprint.cache_bytes(tokens), held)
            + marks * footprint.mark_bytes(tokens)
            + self._budget.drafting_bytes
        )
        others = sum(other.reserved_bytes for other in self.running if other is not sequence)
        return self._budget.cache_bytes - others - sequence.reserved_bytes

    def _prefill(self, sequences: list[Sequence], seconds: float) -> list[Work]:
        """Divide one chunk, of about that many seconds, among the prompts being read."""
        if not sequences:
            return []
        left = self._chunks.chunk(seconds, max(sequence.computed for sequence in sequences))
        shares = {}
        # Short prompts go first, so that none waits for a long one. The oldest always moves.
        for sequence in sorted(sequences, key=lambda sequence: sequence.uncomputed):
            share = left if left > 0 or sequence is not sequences[0] else self._chunks.shortest
            share = min(share, _LONGEST_SCORED_CHUNK) if sequence.is_scoring else share
            if share > 0:
                shares[sequence] = sequence.computable(min(sequence.uncomputed, share))
                left -= shares[sequence]
        finishing = [sequence for sequence, share in shares.items() if share == sequence.uncomputed]
        for sequence, share in shares.items():
            # A first token must not wait for someone else's long chunk in the same step.
            if finishing and sequence not in finishing:
                shares[sequence] = sequence.computable(min(share, self._chunks.shortest))
        return [Work.of(sequence, share) for sequence, share in shares.items()]
