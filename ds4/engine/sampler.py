"""Turns rows of logits into tokens, each row by its own request's rules."""

import hashlib
from dataclasses import dataclass
from typing import Any, cast

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from ds4.engine.request import Sampling, Token
from ds4.engine.sequence import Sequence
from ds4.kernels.ops import Ops
from ds4.kernels.reference_sampling import Draw

REPETITION_WINDOW = 64


@dataclass(frozen=True, slots=True)
class Row:
    sequence: Sequence
    position: int
    """Of the token to draw. With the seed it fixes the draw, whatever else shares the step."""
    allowed: NDArray[np.int32] | None = None


@dataclass(frozen=True, slots=True)
class Drawn:
    """Tokens that may still be on their way."""

    rows: list[Row]
    tokens: mx.array
    scores: dict[int, tuple[mx.array, mx.array]]
    """For rows that want them: the drawn and the top ids, and their log-probabilities."""

    def arrays(self) -> list[mx.array]:
        return [self.tokens, *(array for pair in self.scores.values() for array in pair)]

    def read(self) -> list[Token]:
        """Waits for the device."""
        tokens = [Token(token) for token in _values(self.tokens)]
        for index, (ids, logprobs) in self.scores.items():
            own, *top = zip(_values(ids), _values(logprobs), strict=True)
            tokens[index] = Token(*own, tuple(sorted(top, key=lambda pair: (-pair[1], pair[0]))))
        return tokens


def _values(array: mx.array) -> list[Any]:
    # Not through NumPy: the buffer protocol drops a device's error, and hands over garbage.
    return cast(list[Any], array.tolist())


def reads_history(sequence: Sequence) -> bool:
    """Whether a draw needs the token before it on the host, and so cannot be queued ahead."""
    sampling = sequence.request.sampling
    return bool(
        sequence.request.constrained
        or sampling.presence_penalty
        or sampling.frequency_penalty
        or sampling.repetition_penalty not in (None, 1)
    )


def draw(logits: mx.array, rows: list[Row], ops: Ops) -> Drawn:
    steered = logits
    if any(_is_steered(row) for row in rows):
        steered = mx.stack([_steer(logits[index], row) for index, row in enumerate(rows)])
    tokens = ops.sample(steered, [draw_for(row.sequence, row.position) for row in rows])
    scores = {
        index: _score(logits[index], tokens[index : index + 1], row.sequence.request.logprobs)
        for index, row in enumerate(rows)
        if row.sequence.request.logprobs is not None
    }
    return Drawn(rows, tokens, scores)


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


def _is_steered(row: Row) -> bool:
    return bool(row.sequence.request.sampling.logit_bias) or reads_history(row.sequence)


def _steer(logits: mx.array, row: Row) -> mx.array:
    sequence, sampling = row.sequence, row.sequence.request.sampling
    logits = logits.astype(mx.float32)
    if (penalty := sampling.repetition_penalty) and penalty != 1:
        recent = mx.array(sorted(set(sequence.tokens[-REPETITION_WINDOW:])))
        seen = logits[recent]
        logits[recent] = mx.where(seen > 0, seen / penalty, seen * penalty)
    for ids, shifts in _shifts(sequence, sampling):
        logits = logits.at[mx.array(ids)].add(mx.array(shifts))
    if row.allowed is not None:
        bits = np.unpackbits(row.allowed.view(np.uint8), count=logits.size, bitorder="little")
        logits = mx.where(mx.array(bits), logits, -mx.inf)
    return logits


def _shifts(
    sequence: Sequence, sampling: Sampling
) -> list[tuple[NDArray[np.int32], NDArray[np.float32]]]:
    shifts = []
    if bias := sampling.logit_bias:
        shifts.append((np.fromiter(bias, np.int32), np.fromiter(bias.values(), np.float32)))
    presence, frequency = sampling.presence_penalty or 0, sampling.frequency_penalty or 0
    if (presence or frequency) and sequence.generated:
        reply = np.array(sequence.tokens[sequence.prompt_length :], np.int32)
        ids, counts = np.unique(reply, return_counts=True)
        shifts.append((ids, (-presence - frequency * counts).astype(np.float32)))
    return shifts


def _score(logits: mx.array, token: mx.array, top: int) -> tuple[mx.array, mx.array]:
    """The model's own log-probabilities, before penalties, masks and temperature."""
    logits = logits.astype(mx.float32)
    ids = token
    if top := min(top, logits.size):
        ids = mx.concatenate([token, mx.argpartition(-logits, top - 1)[:top]])
    return ids, logits[ids] - mx.logsumexp(logits)
