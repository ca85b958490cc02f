"""Turns rows of logits into tokens, each row by its own request's rules.

The whole batch shares one graph, so the number of launches does not grow with the rows.
"""

import hashlib
from array import array
from dataclasses import dataclass, field
from typing import Any, cast

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from ds4.engine.request import Token
from ds4.engine.sequence import Sequence
from ds4.kernels.ops import Ops
from ds4.kernels.reference_sampling import Draw

REPETITION_WINDOW = 64

_EARLY_STOP_SHIFT = -1e30
"""It is finite, so that a grammar which allows only a stop id can still end the reply."""


@dataclass(frozen=True, slots=True)
class Row:
    sequence: Sequence
    position: int
    """Of the token to draw. With the seed it fixes the draw, whatever else shares the step."""
    allowed: NDArray[np.int32] | None = None
    drafted: tuple[int, ...] = field(default=(), kw_only=True)
    """The tokens assumed between the sequence's last and `position`. Penalties count them."""


@dataclass(frozen=True, slots=True)
class Scores:
    """The model's own log-probabilities, before penalties, masks and temperature."""

    ids: mx.array
    """For each row: its token, and then the likeliest tokens in any order."""
    logprobs: mx.array
    tops: list[int]
    """How many of the likeliest tokens each row reports."""

    @staticmethod
    def of(logits: mx.array, tokens: mx.array, tops: list[int]) -> "Scores":
        """Lazily scores one uint32 token for each row of [rows, vocabulary] logits."""
        logits, ids = logits.astype(mx.float32), tokens[:, None]
        if top := min(max(tops), logits.shape[1]):
            ids = mx.concatenate([ids, mx.argpartition(-logits, top - 1)[:, :top]], axis=1)
        total = mx.logsumexp(logits, axis=1, keepdims=True)
        return Scores(ids, mx.take_along_axis(logits, ids, axis=1) - total, tops)

    def arrays(self) -> list[mx.array]:
        return [self.ids, self.logprobs]

    def read(self) -> list[Token]:
        """Waits for the device."""
        tokens = []
        for ids, logprobs, top in zip(*map(_values, self.arrays()), self.tops, strict=True):
            own, *others = zip(ids, logprobs, strict=True)
            others.sort(key=lambda pair: (-pair[1], pair[0]))
            tokens.append(Token(*own, tuple(others[:top])))
        return tokens


@dataclass(frozen=True, slots=True)
class Drawn:
    """Tokens that the device may still be computing."""

    rows: list[Row]
    tokens: mx.array
    scores: Scores | None
    """For the rows whose request asks for log-probabilities."""

    def arrays(self) -> list[mx.array]:
        return [self.tokens, *(self.scores.arrays() if self.scores else ())]

    def read(self) -> list[Token]:
        """Waits for the device."""
        scored = iter(self.scores.read() if self.scores else ())
        return [
            Token(token) if row.sequence.request.logprobs is None else next(scored)
            for row, token in zip(self.rows, _values(self.tokens), strict=True)
        ]


def _values(values: mx.array) -> list[Any]:
    # NumPy's buffer protocol would drop a device's error, and hand over garbage.
    return cast(list[Any], values.tolist())


def reads_history(sequence: Sequence) -> bool:
    """Whether the host must know a token before it can lay out the draw of the next."""
    sampling = sequence.request.sampling
    return bool(
        sequence.request.constrained
        or sampling.presence_penalty
        or sampling.frequency_penalty
        or sampling.repetition_penalty not in (None, 1)
    )


def draw(logits: mx.array, rows: list[Row], ops: Ops) -> Drawn:
    """Lays out a draw from each row of [rows, vocabulary] logits. Nothing is evaluated."""
    steered = _mask(_shift(_penalize_repeats(logits, rows), rows), rows)
    tokens = ops.sample(steered, [draw_for(row.sequence, row.position) for row in rows])
    wanted = (row.sequence.request.logprobs for row in rows)
    tops = {index: top for index, top in enumerate(wanted) if top is not None}
    if not tops:
        return Drawn(rows, tokens, None)
    scored = slice(None) if len(tops) == len(rows) else mx.array(list(tops))
    return Drawn(rows, tokens, Scores.of(logits[scored], tokens[scored], list(tops.values())))


def draw_for(sequence: Sequence, position: int) -> Draw:
    sampling = sequence.request.sampling
    name = f"{sequence.seed}:{position - sequence.prompt_length}".encode()
    temperature = 1.0 if sampling.temperature is None else sampling.temperature
    return Draw(
        key=int.from_bytes(hashlib.blake2b(name, digest_size=8).digest()),
        # Dividing by less would overflow, and no other token would stand a chance anyway.
        temperature=temperature if temperature >= 1e-5 else 0.0,
        top_k=sampling.top_k or 0,
        top_p=1.0 if sampling.top_p is None else sampling.top_p,
        min_p=sampling.min_p or 0.0,
    )


def _penalize_repeats(logits: mx.array, rows: list[Row]) -> mx.array:
    places: list[int] = []
    penalties: list[float] = []
    for index, row in enumerate(rows):
        if (penalty := row.sequence.request.sampling.repetition_penalty) and penalty != 1:
            recent = [*row.sequence.input.keys[-REPETITION_WINDOW:], *row.drafted]
            ids = {key for key in recent[-REPETITION_WINDOW:] if key >= 0}  # Not image rows.
            places += [index * logits.shape[1] + token for token in ids]
            penalties += [penalty] * len(ids)
    if not places:
        return logits
    flat, at = logits.astype(mx.float32).flatten(), mx.array(places)
    seen, factors = flat[at], mx.array(penalties)
    lowered = mx.where(seen > 0, seen / factors, seen * factors)
    return mx.put_along_axis(flat, at, lowered, axis=0).reshape(logits.shape)


def _shift(logits: mx.array, rows: list[Row]) -> mx.array:
    """Adds logit bias and penalties, and holds back stop ids until `min_tokens`."""
    ids, shifts, counts = array("i"), array("f"), []
    vocabulary = logits.shape[1]
    for row in rows:
        sequence, before = row.sequence, len(ids)
        own_ids, own_shifts = sequence.logit_shifts.after(sequence.tokens, row.drafted)
        ids += own_ids
        shifts += own_shifts
        if row.position - sequence.prompt_length < sequence.request.min_tokens:
            stops = [token for token in sequence.request.stop_ids if token < vocabulary]
            ids.extend(stops)
            shifts.extend([_EARLY_STOP_SHIFT] * len(stops))
        counts.append(len(ids) - before)
    if not ids:
        return logits
    owners = np.arange(len(rows), dtype=np.int32).repeat(counts)
    places = mx.array(owners), mx.array(np.asarray(ids))
    return logits.astype(mx.float32).at[places].add(mx.array(np.asarray(shifts)))


def _mask(logits: mx.array, rows: list[Row]) -> mx.array:
    if all(row.allowed is None for row in rows):
        return logits
    bits = np.ones(logits.shape, np.uint8)
    for own, row in zip(bits, rows, strict=True):
        if row.allowed is not None:
            own[:] = np.unpackbits(row.allowed.view(np.uint8), count=own.size, bitorder="little")
    return mx.where(mx.array(bits, mx.bool_), logits, -mx.inf)
